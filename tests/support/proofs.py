"""Writes a spec, and gives how its claims end."""

from support.specs import write_spec
from tilery.specfile.reader import SpecReader
from tilery.tools.proofs.prover import prove

_KINDS = {"written": "is written", "race": "race", "inside": "stay inside"}


def claims_of(path, target="cpu"):
    """By `written`, `race` and `inside`, for a spec with one kernel and one output."""
    reader = SpecReader()
    spec = reader.read(path)
    assert spec, reader.errors
    claims = prove(spec, [target])
    return {kind: c for kind, end in _KINDS.items() for c in claims if c.text.endswith(end)}


def tile_claims(folder, parameters, body, rest):
    lines = "\n".join(f"    {line.strip()}" for line in body.strip().splitlines())
    return claims_of(write_spec(folder, f"kernel k({parameters}) {{\n{lines}\n}}\n", rest))


def failures(claims):
    """For each claim that is not proved: the finding's message, or the reason it is unknown."""
    return {
        kind: claim.verdict.message if claim.end == "refuted" else f"? {claim.verdict.reason}"
        for kind, claim in claims.items()
        if claim.end != "proved"
    }
