from celery import Celery

app = Celery("worker_app")
app.config_from_object("django.conf:settings", namespace="CELERY")
