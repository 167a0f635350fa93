"""Everything Ray, HTTP and command line. `deployments.app:build` is the Serve application."""
