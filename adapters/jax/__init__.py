"""Code that the optax adapter shares with the Keras adapter on its JAX backend."""
