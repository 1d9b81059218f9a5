"""Who goes where: routers, capacity, drop rules and their statistics. All of it sees global arrays."""
