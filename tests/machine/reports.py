"""What becomes of the report that a task with links owes Celery: it is taken, its taker dies, or it is made."""

from tests.machine.base import Base, choose, picks
from tests.machine.moves import move
from vega_celery.store import reports


class Reports(Base):
    def with_report(self, standing):
        return [node for node in self.model.nodes if node.report_standing == standing]

    @move(when=lambda self: self.with_report("due") or self.with_report("taken"))
    def take_reports(self):
        due = self.with_report("due")
        taken = reports.take(self.runtime.database, [row.id for row in self.rows().values()])
        assert sorted(taken) == sorted(node.id for node in due)
        for node in due:
            node.report = "taken"

    @move(when=lambda self: self.with_report("taken"), pick=picks)
    def let_a_report_lapse(self, pick):
        node = choose(self.with_report("taken"), pick)
        self.site.sql("UPDATE vega_tasks SET report_at = finished_at WHERE id = :id", id=node.id)
        node.report = None

    @move(when=lambda self: self.with_report("due") or self.with_report("taken"), pick=picks)
    def mark_a_report(self, pick):
        """One that is due may be marked by a taker that was slow."""
        node = choose(self.with_report("due") + self.with_report("taken"), pick)
        assert [reports.mark_made(self.runtime.database, [node.id]) for _ in range(2)] == [1, 0]
        node.report = "made"
