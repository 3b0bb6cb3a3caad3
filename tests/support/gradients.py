"""An elementwise op and its backward op, written out for a test."""


def write_pair(
    folder, forward, derivative, types="[f32]", backward_types=None, shape="N", grid="cdiv(N, B)"
):
    """Writes `k.yaml` and `back.yaml`. `forward` and `derivative` are formulas in `v`."""
    (folder / "k.tile").write_text(f"""
        kernel k(x: T[N], out y: T[N], const B) {{
            i = program_id(0) * B + arange(B)
            v = f32(x[i])
            y[i] = {forward}
        }}
        kernel back(x: T[N], grad_y: T[N], out grad_x: T[{shape}], const B) {{
            i = program_id(0) * B + arange(B)
            v = f32(x[i])
            grad_x[i] = f32(grad_y[i]) * ({derivative})
        }}
    """)
    for name, allowed, programs, more in [
        ("k", types, "cdiv(N, B)", "backward: back.yaml\n"),
        ("back", backward_types or types, grid, ""),
    ]:
        (folder / f"{name}.yaml").write_text(
            f"version: 1\nname: {name}\nsource: k.tile\ntypes: {{T: {allowed}}}\n"
            f"launch: {{grid: {programs}, constants: {{B: 16}}}}\n{more}"
        )
