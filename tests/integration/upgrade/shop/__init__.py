"""A Django project that uses only the documented API, so that it runs on the release and on the current code.

It is imported as the top-level package `shop`, because the dump stores the import paths of its functions and classes.
"""
