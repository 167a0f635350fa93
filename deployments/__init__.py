"""Everything Ray, HTTP and command line. `deployments.app:build` is the Serve application."""

from deployments.import_path import put_rays_folders_last

put_rays_folders_last()  # here, since this is the first of our code that any of Ray's workers runs
