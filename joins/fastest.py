"""Ask three weather providers, take the first answer, and cancel the others."""

from celery import Celery

from vega_celery import Vega, current_context
from vega_celery.cli import sandbox

app = Celery("weather")
vega = Vega(app)


SECONDS = {"met-office": 45, "open-meteo": 0.2, "noaa": 60}


@vega.task
def forecast(provider):
    current_context().signal.sleep(SECONDS[provider])
    return f"18 C and dry, says {provider}"


with sandbox.worker(app, concurrency=3):
    race = vega.wait_one({provider: forecast.s(provider) for provider in SECONDS}, cancel_rest=True)
    print("First answer:", race.get(60))
    sandbox.show(race)
