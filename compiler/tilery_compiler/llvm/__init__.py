"""What the back ends that go through LLVM share: writing its IR, and each op's meaning in it."""
