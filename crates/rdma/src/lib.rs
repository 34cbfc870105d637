//! Reliable connections and one-sided operations over verbs.
