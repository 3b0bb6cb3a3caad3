"""What the back ends that go through LLVM share: writing its IR, and the meaning of each op in it."""
