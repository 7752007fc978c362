"""The torch-facing calls, one package for each. `_call_path` and `_dispatcher` serve them all."""
