"""The composite operators, a module for each: its shape rule, its VJP, its sharding rule and its decomposition."""
