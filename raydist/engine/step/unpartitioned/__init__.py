"""The two steps that the partitioner can't take: one that runs on each replica, and an eager one."""
