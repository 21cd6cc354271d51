"""Postgres and SQLite are held to the same behaviour."""

import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import text

from sluiceway.contracts.errors import ConfigurationError, InvalidRequest, Unavailable
from sluiceway.contracts.progress import Progress, Record
from sluiceway.contracts.settings import Settings
from sluiceway.db.columns import dump_json, load_json
from sluiceway.db.database import Database
from sluiceway.db.jobs import JobStore
from sluiceway.db.tables import VERSION_TABLE, schema
from sluiceway.migrations.upgrade import upgrade
from tests.db.support import AWKWARD, completed, query
from tests.models import make_job
from tests.servers import free_port


def test_the_migrations_build_the_tables_of_today(database):
    with database.transaction() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert [change for change in compare_metadata(context, schema) if change[0][0] != "modify_comment"] == []


def test_upgrades_at_once_do_not_collide(any_database_url):
    command = [sys.executable, "-P", "-m", "sluiceway.cli", "db", "upgrade", "--database-url", any_database_url]
    upgrades = [subprocess.Popen(command) for _ in range(3)]
    assert [process.wait() for process in upgrades] == [0, 0, 0]


def test_a_schema_that_is_missing_or_ahead_is_refused(any_database_url):
    with closing(Database(Settings(database_url=any_database_url))) as database:
        with pytest.raises(ConfigurationError, match="sluiceway db upgrade"):
            JobStore(database).get(["x"])
        upgrade(database)
        with database.unchecked_transaction() as connection:
            connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
        with pytest.raises(ConfigurationError, match="later release"):
            JobStore(database).get(["x"])


def test_ctrl_c_in_the_middle_of_a_command_stays_an_interrupt(postgres_server, monkeypatch):
    def interrupted(cursor, *_, **__):
        cursor.connection.pgconn.send_query(b"SELECT 1")
        raise KeyboardInterrupt

    def ask():
        with database.unchecked_transaction() as connection:
            return connection.scalar(text("SELECT 7"))

    with closing(Database(Settings(database_url=postgres_server.url))) as database:
        ask()
        with monkeypatch.context() as patch:
            patch.setattr(psycopg.Cursor, "execute", interrupted)
            with pytest.raises(KeyboardInterrupt):
                ask()
        assert ask() == 7
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:  # an error while the caller winds up is still an error
            with pytest.raises(ConfigurationError), database.unchecked_transaction() as connection:
                connection.execute(text("SELECT nothing"))


def test_any_text_and_time_come_back_whole(store, database):
    submitted_at = datetime(2027, 1, 2, 3, 4, 5, 678, tzinfo=timezone(timedelta(hours=9)))
    job = make_job(AWKWARD, stop=AWKWARD, logit_bias={5: 1.5}).model_copy(
        update={"metadata": {AWKWARD: [AWKWARD]}, "submitted_at": submitted_at, "streamed": True}
    )
    store.save([completed(job, AWKWARD), completed(make_job("plain"))])
    assert store.get([job.id])[job.id] == completed(job, AWKWARD)
    assert store.get([job.id])[job.id].job.submitted_at.tzinfo == UTC
    assert query(database, "SELECT count(*) FROM jobs WHERE request ->> 'prompt' = 'plain'")[1] == [(1,)]


@given(st.lists(st.sampled_from([*'\0\uffff0\\u"\ud83d', "d83d", "u0000"]), max_size=12).map("".join))
def test_json_escaping_is_reversible(value):
    assert load_json(dump_json({value: value})) == {value: value}


def test_adding_an_id_twice_keeps_the_first(store):
    first, other = make_job("first"), make_job()
    assert store.add([first]) == {first.id}
    assert store.add([make_job("second").model_copy(update={"id": first.id}), other]) == {other.id}
    assert store.get([first.id])[first.id].job.request.prompt == "first"


def test_a_final_status_is_written_once(store):
    job = make_job()
    store.add([job])
    assert store.save([Record(job=job, progress=Progress(status="running"))]) == set()
    assert store.get([job.id])[job.id].progress.status == "running"
    store.save([completed(job, "first")])
    store.save([completed(job, "second")])
    store.save([Record(job=job, progress=Progress(status="running"))])
    assert not store.end(job.id, "cancelled")
    assert store.get([job.id])[job.id].progress == completed(job, "first").progress


def test_a_cancellation_stands_but_gains_the_work_done(store):
    job = make_job()
    store.add([job])
    assert store.end(job.id, "cancelled")
    assert store.save([completed(job, "partial")]) == {job.id}
    store.save([completed(job, "again")])
    progress = store.get([job.id])[job.id].progress
    assert (progress.status, progress.finish_reason, progress.output) == ("cancelled", None, "partial")


def test_unfinished_jobs_come_in_pages(store):
    jobs = [make_job() for _ in range(5)]
    store.add(jobs)
    store.save([completed(jobs.pop(1))])
    first = store.unfinished(None, 3)
    assert [job.id for job in first + store.unfinished(first[-1], 3)] == [job.id for job in jobs]


def test_a_query_is_passed_on_as_typed(database):
    assert query(database, "SELECT '100% :sure?' AS said;") == (["said"], [("100% :sure?",)])
    assert query(database, "SELECT id, status FROM jobs") == (["id", "status"], [])


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM jobs",
        "DROP TABLE jobs",
        "COMMIT; DELETE FROM jobs",
        "WITH gone AS (DELETE FROM jobs RETURNING id) SELECT * FROM gone",
        "SELECT nothing FROM jobs",
    ],
)
def test_a_query_cannot_write(database, store, sql):
    store.add([make_job()])
    with pytest.raises(InvalidRequest, match="query failed"):
        query(database, sql)
    store.add([make_job()])
    assert len(store.unfinished(None, 9)) == 2


def test_an_unreachable_database_is_named_without_its_password():
    url = f"postgres://me:hunter2@127.0.0.1:{free_port()}/history?password=hunter2"
    with pytest.raises(Unavailable, match="127.0.0.1.*history") as caught:
        JobStore(Database(Settings(database_url=url))).get(["x"])
    assert "hunter2" not in str(caught.value)
