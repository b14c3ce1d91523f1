"""Parked runs outlive releases, so the digests of their calls must stay as they are."""

import threading
from datetime import datetime, timezone
from decimal import Decimal
from enum import Enum
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field
from sqlalchemy.orm import DeclarativeBase, Mapped, make_transient_to_detached, mapped_column

from vega_celery.lifecycle import promises
from vega_celery.runtime.workflows.digests import Digests


class Order(BaseModel):
    number: int
    id: UUID = Field(default_factory=uuid4)


class Base(DeclarativeBase):
    pass


class Customer(Base):
    __tablename__ = "customers"
    id: Mapped[int] = mapped_column(primary_key=True)
    visits: Mapped[int]


def loaded(customer):
    make_transient_to_detached(customer)
    return customer


Colour = Enum("Colour", ["RED", "GREEN"])


class Plain:
    def __init__(self, number):
        self.number = number


def circle(number):
    values = [number]
    values.append(values)
    return values


def test_the_stored_forms():
    moment = datetime(2030, 1, 1, tzinfo=timezone.utc)
    assert (
        Digests("json").of("step", "charge", (42, "é", Decimal("1.5"), moment), {"b": None, "a": [1.5]})
        == "f4f9f1e8721bc797dae45263"
    )
    assert promises.id_of("paid-42") == "391d515f-26ba-59e4-9c59-a874eba736a9"


@pytest.mark.parametrize(
    ("one", "same", "other"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 1}),
        ({1: 1, "b": 2}, {"b": 2, 1: 1}, {1: 2, "b": 2}),
        ((1, 2), [1, 2], [2, 1]),
        ({0, 8, 16}, {16, 8, 0}, {0, 8}),
        (Order(number=1), Order(number=1), Order(number=2)),
        ([threading.Lock(), 1], [threading.Lock(), 1], [threading.Lock(), 2]),
        (loaded(Customer(id=1, visits=1)), loaded(Customer(id=1, visits=2)), loaded(Customer(id=2, visits=1))),
        (Colour.RED, Colour.RED, Colour.GREEN),
        (circle(1), circle(1), circle(2)),
    ],
)
def test_what_can_be_serialised_counts_and_its_order_of_filling_does_not(one, same, other):
    of = Digests("json").of
    assert of(one) == of(same) != of(other)


def test_an_object_counts_where_the_serialiser_takes_it():
    assert Digests("json").of(Plain(1)) == Digests("json").of(Plain(2))
    assert Digests("pickle").of(Plain(1)) == Digests("pickle").of(Plain(1)) != Digests("pickle").of(Plain(2))
