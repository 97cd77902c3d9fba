"""django-tasks-db, tuned to poll every 10 ms. It runs only the workload `background_tasks`."""

import sys

from benchmarks.engines import django_sagas


class Engine(django_sagas.Engine):
    workloads = {"background_tasks"}

    def __init__(self, url):
        super().__init__(url, "tasks_db_settings")

    def get_worker_command(self):
        return [sys.executable, "-m", "django", "db_worker", "--interval=0.01", "--no-startup-delay", "--verbosity=0"]

    def get_task_results(self, keys):
        query = "SELECT id::text, return_value::int FROM django_tasks_database_dbtaskresult WHERE status = 'SUCCESSFUL'"
        return self._fetch_results(query, keys)
