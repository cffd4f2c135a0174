//! Ask an ifs pool where files are.
