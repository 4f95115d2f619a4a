"""The pure step function, the resolver, the driver, the journal and its stores."""
