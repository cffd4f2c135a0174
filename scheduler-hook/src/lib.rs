//! Rank the nodes of an ifs pool for a task.
