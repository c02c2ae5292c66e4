//! Token ids and block hashes, checked against what vLLM and Transformers produce.

mod real_model;
