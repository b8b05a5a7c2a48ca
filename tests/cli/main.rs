//! Black-box tests of the `fluxcore` command, on tiny checkpoints that are made from a seed.
//!
//! The expected pictures in `tests/goldens` are diffusers' own; `scripts/make_goldens.py` regenerates them.

mod support;
mod tiny;

mod bad_files;
mod bad_weights;
mod batch;
mod batch_files;
mod bench;
mod corruption;
mod demo;
mod devices;
mod downloads;
mod edit_goldens;
mod edit_rules;
mod embedders;
mod fetch;
mod flux1;
mod flux2_dev;
mod formats;
mod gpu;
mod hub_access;
mod info;
mod interrupt;
mod jit;
mod klein_base;
mod layouts;
mod lookalikes;
mod lora;
mod lora_engine;
mod lora_reports;
mod manual;
mod models;
mod native;
mod on_demand;
mod outputs;
mod paths;
mod pictures;
mod plan;
mod precision;
mod prompts;
mod renders;
mod repainting;
mod self_check;
mod serve;
mod serve_limits;
mod serve_openai;
mod settings;
mod step_cache;
mod store;
mod streaming;
mod tune;
mod variants;
