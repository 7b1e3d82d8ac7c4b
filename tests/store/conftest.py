from store.fixtures import state_directory

__all__ = ["state_directory"]
