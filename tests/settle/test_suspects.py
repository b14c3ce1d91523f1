"""Who pays when a whole worker is lost."""

from vega_celery.settle import suspects
from vega_celery.store.losses import Judgement, Suspect


def test_a_task_that_was_alone_pays():
    assert suspects.judge({"one"}, []) == Judgement(likeliest="one", is_blamed=True)


def test_of_several_that_are_lost_for_the_first_time_none_pays():
    assert suspects.judge({"one", "two"}, []) == Judgement()


def test_the_suspect_that_started_last_pays_only_if_it_was_the_likeliest_before():
    earlier = Suspect("earlier", 10.0, 2, True)
    for was_likeliest in (False, True):
        judgement = suspects.judge({"earlier", "later"}, [Suspect("later", 20.0, 2, was_likeliest), earlier])
        assert judgement == Judgement(likeliest="later", is_blamed=was_likeliest)
