"""The parts from which the models are built, each as one rank's share."""
