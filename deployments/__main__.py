from deployments.import_path import drop_working_directory

drop_working_directory()

from deployments.cli import main  # noqa: E402

main()
