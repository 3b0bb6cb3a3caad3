"""Hand-written schedules, for testing what runs them apart from what chooses them."""

from tilery.plan import schedules
from tilery.scheduling.schedule import Schedule, ScheduledLaunch


def launch(source, grid, bind=None, line=None, **options):
    """`line` is the declared kernel's line that all of `source` stands for."""
    return source.strip() + "\n", grid, bind or {}, line, options


def use_schedule(monkeypatch, launches, filled=(), require=(), tiles=None, reads=()):
    """Every declared kernel then gets a new, equal schedule. Gives the list of the calls."""
    calls = []

    def scheduler(graph):
        def scheduled(source, grid, bind, line, options):
            span = graph.span
            place = type(span)(span.source, line, 5) if line else span
            name = source.partition("kernel ")[2].partition("(")[0]
            return ScheduledLaunch(name, source, (place,) * source.count("\n"), grid, bind, options)

        def schedule(call):
            calls.append((call, {name: call.numbers[name] for name in reads}))
            parts = tuple(scheduled(*each) for each in launches)
            return Schedule(parts, frozenset(filled), tuple(require), tiles or {})

        return schedule

    monkeypatch.setattr(schedules, "Scheduler", scheduler)
    return calls
