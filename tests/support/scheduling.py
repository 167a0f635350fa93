from engine.scheduling.scheduler import Scheduler
from engine.types import Limits

PAGE = 4


def make_scheduler(budget=8, batch=4, pages=16, **features):
    return Scheduler(Limits(pages * PAGE - 1, pages * PAGE, budget, batch, pages, PAGE, **features))
