"""Models that scikit-learn fits outside the engine, which takes their results as inputs."""
