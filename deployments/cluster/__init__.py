"""What plugs into Ray Serve to scale the model and to route requests to its replicas."""
