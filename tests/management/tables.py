from django.apps import apps


def dump_tables(*app_labels):
    """Every row of these apps' tables."""
    models = [model for label in app_labels for model in apps.get_app_config(label).get_models()]
    return {model.__name__: list(model._base_manager.order_by("pk").values()) for model in models}
