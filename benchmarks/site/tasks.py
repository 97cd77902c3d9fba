from django.tasks import task


@task
def return_one():
    return 1
