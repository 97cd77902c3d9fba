from sagas.models import Run
from tests.apps.services_app import models, workflows
from tests.apps.services_app.models import Part

# The ``Review`` workflow for each type of status field, primary key and model inheritance.
REVIEW_WORKFLOWS = [
    value
    for value in vars(workflows).values()
    if isinstance(value, type) and issubclass(value, workflows.Review) and hasattr(value, "workflow_definition")
]


def create_row(flow, **values):
    model = flow.workflow_definition.model
    if model is models.CodedPaper:
        values.setdefault("code", "2024/Q1 é")
    return model.objects.create(**values)


def start_row(flow, **values):
    row = create_row(flow, **values)
    flow.start(row)
    return row


def reload_row(row):
    return type(row)._default_manager.get(pk=row.pk)


def get_history(run):
    return list(Run.objects.get(pk=run.pk).history.values_list("kind", "name"))


def get_part(sheet, title):
    return Part.objects.get(sheet=sheet, title=title)
