class ReplicaRouter:
    """Writes go to "primary". No process has a "replica", so any read that is sent there fails."""

    def db_for_read(self, model, **hints):
        return "replica"

    def db_for_write(self, model, **hints):
        return "primary"
