"""What the planner makes of a schedule. These are written by hand."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilery
from support.exported import link, needs_cc
from support.schedules import launch, use_schedule
from support.specs import refused, write_spec
from tilery.launch import executor
from tilery.plan.tuned import model_of
from tilery.specfile.model import Winner
from tilery.specfile.tuned import tuning_path, tuning_text
from tilery.tuning import search
from tilery.tuning.tiles import TileSearch

TOTAL = """kernel k(x: T[M, N], seed: i64, out y: T[M] = 7) {
    axis m < M, n < N
    y[m] = sum(x[m, n], n) + seed
}
"""
PARTS = launch(
    """
kernel parts(x: f32[M, N], out t: f32[M, cdiv(N, 4)]) {
    t[program_id(0), program_id(1)] = sum(x[program_id(0), program_id(1) * 4 + arange(4)])
}""",
    ("M", "cdiv(N, 4)"),
    num_warps=2,
    num_stages=2,
)
FINISH = launch(
    """
kernel finish(t: f32[M, P], seed: i64, out y: f32[M]) {
    y[program_id(0)] = sum(t[program_id(0), arange(64)]) + f32(seed)
}""",
    ("M",),
)
FIRST_ONLY = launch("kernel first(out y: f32[M]) {\n    y[0] = 1.0\n}", ("1",))
X = np.arange(30, dtype=np.float32).reshape(3, 10)


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", "cpu")


def plan_of(op, *args, target=None, **kwargs):
    return op.dispatcher.prepare(args, kwargs, target).plan


def test_launches_share_scratch_and_nothing_is_filled(monkeypatch):
    use_schedule(monkeypatch, [PARTS, FINISH])
    op = tilery.loads(TOTAL).k
    assert_array_equal(op(X, 5), X.sum(1) + 5)
    plan = plan_of(op, X, 5)
    assert plan.actions == plan.launches
    assert [str(each.layout) for each in plan.allocations] == ["f32[3]", "f32[3, 3]"]


def test_only_a_scalar_that_is_looked_up_makes_a_plan_for_each_value(monkeypatch):
    for reads, plans in [((), 1), (("seed",), 3)]:
        calls = use_schedule(monkeypatch, [PARTS, FINISH], reads=reads)
        op = tilery.loads(TOTAL).k
        for seed in (2, 3, 5):
            assert_array_equal(op(X, seed), X.sum(1) + seed)
        assert len(calls) == plans
    assert calls[0][0].strides == {"x": (10, 1), "y": (1,)}
    assert calls[0][0].fixed is None


def test_equal_text_compiles_once_and_other_text_is_not_taken_for_it(monkeypatch):
    use_schedule(monkeypatch, [PARTS, FINISH])
    op = tilery.loads(TOTAL).k
    one, other = (plan_of(op, x, 0).launches[0].variant() for x in (X, X[:2]))
    assert one is other
    assert_array_equal(op(X, 0), X.sum(1))
    use_schedule(monkeypatch, [PARTS, (FINISH[0].replace("+ f32", "- f32"), *FINISH[1:])])
    assert_array_equal(tilery.loads(TOTAL).k(X, 1), X.sum(1) - 1)


def test_only_new_text_is_explained(monkeypatch, capsys):
    monkeypatch.setenv("TILERY_EXPLAIN", "1")
    use_schedule(monkeypatch, launches := [PARTS, FINISH])
    op = tilery.loads(TOTAL).k
    op(X, 0), op(X[:2], 0)
    assert not capsys.readouterr().err
    launches.append(FIRST_ONLY)
    op(X[:, :5], 0)
    assert "compiling `k` again" in capsys.readouterr().err


@pytest.mark.parametrize(("fill", "rest"), [(" = 7", 7), ("", 0)])
def test_a_filled_output_is_filled_whoever_made_it(monkeypatch, fill, rest):
    use_schedule(monkeypatch, [FIRST_ONLY], filled=["y"])
    op = tilery.loads(TOTAL.replace(" = 7", fill)).k
    assert_array_equal(op(X, 0), [1, rest, rest])
    assert_array_equal(op(X, 0, y=np.full(3, -1, np.float32)), [1, rest, rest])


def test_a_repeated_call_stays_out_of_python(monkeypatch):
    use_schedule(monkeypatch, [PARTS, FINISH], filled=["y"])
    op = tilery.loads(TOTAL).k
    op(X + 1, 2), op(X + 2, 3)
    monkeypatch.delattr(executor, "execute")
    assert_array_equal(op(2 * X, 5), 2 * X.sum(1) + 5)


def test_errors_point_into_the_users_file(monkeypatch):
    wrong = launch("kernel first(out y: f32[M]) {\n    y[0] = nothing\n}", ("1",), line=3)
    use_schedule(monkeypatch, [wrong])
    with refused("unknown-name", "<text>:3:5", "sum(x[m, n], n)"):
        tilery.loads(TOTAL).k(X, 0)


def test_scratch_does_not_meet_the_ops_names(monkeypatch, tmp_path):
    use_schedule(monkeypatch, [PARTS, FINISH])
    rest = "params: {t: 'f32[A, B]', u: 'out f32[A]'}\nbind: {x: t, y: u, seed: A}"
    assert_array_equal(tilery.load(write_spec(tmp_path, TOTAL, rest))(X), X.sum(1) + 3)


def test_a_scalar_may_be_called_stride(monkeypatch):
    use_schedule(monkeypatch, [PARTS, (*FINISH[:2], {"seed": "2 * stride"}, *FINISH[3:])])
    assert_array_equal(tilery.loads(TOTAL.replace("seed", "stride")).k(X, 3), X.sum(1) + 6)


def test_the_specs_settings_win(monkeypatch, tmp_path):
    calls = use_schedule(monkeypatch, [PARTS, FINISH])
    rest = """
    types: {T: [f32]}
    launch: {tiles: {m: 2, n: HALF}, constants: {HALF: N // 2}, cuda: {tiles: {m: 8}, num_warps: 8}}
    """
    op = tilery.load(write_spec(tmp_path, TOTAL, rest))
    plan_of(op, X, 0)
    options = plan_of(op, X, 0, target="sim:sm_80").launches[0].options
    assert [call.tiles for call, _ in calls] == [{"m": 2, "n": 5}, {"m": 8, "n": 5}]
    assert (options.num_warps, options.num_stages) == (8, 2)
    assert plan_of(op, X, 0, target="sim:sm_80", num_warps=1).launches[0].options.num_warps == 1


@needs_cc
def test_an_export_gets_typical_numbers_and_checks_the_conditions(monkeypatch, command, tmp_path):
    calls = use_schedule(monkeypatch, [PARTS, FINISH], require=["N <= 256"], reads=["M", "N"])
    write_spec(tmp_path, TOTAL, "types: {T: [f32]}\ntest: {cases: [{M: 50, N: 70}]}")
    command("export k.yaml seed=4")
    ((call, numbers),) = calls
    assert (numbers, call.strides["x"], call.fixed) == ({"M": 50, "N": 70}, (70, 1), {"seed"})
    assert "Requires N <= 256." in (tmp_path / "k.h").read_text()
    function, y = link("k"), np.zeros(3, np.float32)
    assert function(x=X, y=y) == "OK"
    assert_array_equal(y, X.sum(1) + 4)
    assert function(x=np.zeros((3, 257), np.float32), y=y) == "REQUIRE"


def test_an_export_takes_the_tuning_of_its_typical_call(monkeypatch, command, tmp_path):
    calls = use_schedule(monkeypatch, [PARTS, FINISH])
    rest = "types: {T: [f32]}\nlaunch: {tune: {key: [N]}}\ntest: {cases: [{N: 70}, {N: 9}]}"
    winner = Winner(0, {"T": "f32"}, {"N": 70}, {"n": "32"}, {})
    tuning_path(write_spec(tmp_path, TOTAL, rest), model_of("cpu")).write_text(
        tuning_text([winner])
    )
    command("export k.yaml"), command("export k.yaml --case 2")
    assert [call.tiles for call, _ in calls] == [{"n": 32}, {}]


def test_a_search_for_a_gpu_also_moves_warps_and_stages(monkeypatch):
    use_schedule(monkeypatch, [PARTS, FINISH], tiles={"m": 1})
    monkeypatch.setattr(search, "best_time", lambda *_: 1.0)
    spec = tilery.loads(TOTAL).k.dispatcher.spec
    tuning = TileSearch(spec, 0, "sim:sm_80", {"M": 1, "N": 4}, {})
    assert not tuning.run(600, lambda: None).candidate
    tried = [[each.term for each in t.candidate.values()] for t in tuning.tuner.ranking[1:]]
    # Other tiles give this schedule again, so they are not timed.
    assert tried == [[1, 4, 2], [1, 1, 2], [1, 2, 3], [1, 2, 1], [1, 8, 2], [1, 2, 4]]


def test_tiled_output_keeps_apart_kernels_of_one_name(monkeypatch, command, tmp_path):
    again = (FINISH[0].replace("finish", "parts"), *FINISH[1:])
    use_schedule(monkeypatch, [PARTS, again], filled=["y"], require=["N <= 256"])
    write_spec(tmp_path, TOTAL, "types: {T: [f32]}\ntest: {cases: [{M: 5, N: 7}, {M: 1, N: 999}]}")
    command("compile k.yaml --emit tiled -o out")
    assert "0 findings" in command("check out")
    op = tilery.load("out/k.yaml")
    assert_array_equal(op(X, 2), X.sum(1) + 2)
    with refused("requirement", "N <= 256"):
        op(np.zeros((1, 999), np.float32), 0)
