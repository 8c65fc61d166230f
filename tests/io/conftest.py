from tests.cli.helpers import temp_working_directory

__all__ = ["temp_working_directory"]
