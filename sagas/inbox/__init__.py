"""The pages of work items. The admin and ``sagas.inbox.urls`` serve the same views, each with its own skin."""
