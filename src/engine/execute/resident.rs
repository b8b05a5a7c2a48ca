//! The weights and programs that an engine keeps between renders.

use std::sync::{Arc, Mutex};

use super::encodings::EncoderId;
use crate::base::lock;
use crate::engine::plan::{Held, RenderPlan};
use crate::flux::nn::encoder::Text;
use crate::graph::{Graph, Plan, Program, WeightCache};
use crate::io::reader::Method;
use crate::tensor::Device;
use crate::{MemoryOptions, Result, Switch};

/// A network's weights, and perhaps the program that last ran them, with its arena and CUDA graphs.
#[derive(Default)]
pub struct ResidentNetwork {
    /// The weights. The cache is empty while the program has them.
    cache: WeightCache,
    program: Option<Program>,
    /// The digests of the references whose keys and values the program holds.
    pub references: Vec<[u8; 32]>,
}

impl ResidentNetwork {
    pub fn has_program(&self) -> bool {
        self.program.is_some()
    }

    pub fn weights(&self) -> &WeightCache {
        self.program.as_ref().map_or(&self.cache, Program::cache)
    }

    /// Frees the program, whose graphs hold the addresses of the weights, so that these may change.
    pub fn unload(&mut self) -> &mut WeightCache {
        if let Some(program) = self.program.take() {
            (self.cache, self.references) = (program.unload(), vec![]);
        }
        &mut self.cache
    }

    /// Returns the kept program, with this graph's constants, or else a new one. Its resident weights must be loaded.
    pub fn compile(&mut self, device: &dyn Device, graph: &Graph, plan: &Plan) -> Result<&mut Program> {
        match self.program.as_mut().filter(|program| program.runs(graph, plan)) {
            Some(program) => program.write_constants(graph)?,
            None => self.program = Some(Program::new(device, graph, plan, self.unload())?),
        }
        Ok(self.program())
    }

    /// Returns the program, which [`Self::compile`] must have made.
    pub fn program(&mut self) -> &mut Program {
        self.program.as_mut().expect("it has been compiled")
    }

    fn runs(&self, graph: &Graph, plan: &Plan) -> bool {
        self.program.as_ref().is_some_and(|program| program.runs(graph, plan))
    }

    fn allocated_bytes(&self) -> usize {
        self.weights().allocated_bytes() + self.program.as_ref().map_or(0, Program::arena_allocation)
    }
}

#[derive(Default)]
pub struct ResidentWeights {
    pub text: ResidentNetwork,
    /// The VAE's encoder.
    pub pictures: WeightCache,
    /// The transformer, its adapters and the VAE's decoder.
    pub image: ResidentNetwork,
    /// The VRAM that the last plan could spend.
    pub budget: Option<usize>,
    /// The text encoders that ran last.
    encoders: Vec<EncoderId>,
}

/// Gives one render sole use of the resident weights, and hands them back to their owner when it is dropped.
pub struct ResidentGuard<'a> {
    owner: &'a Mutex<ResidentWeights>,
    options: &'a MemoryOptions,
    pub resident: ResidentWeights,
    /// Whether the programs are worth keeping, and no work on them has stopped midway.
    pub keeps_programs: bool,
}

impl<'a> ResidentGuard<'a> {
    pub fn new(owner: &'a Mutex<ResidentWeights>, options: &'a MemoryOptions) -> Self {
        Self { owner, options, resident: std::mem::take(&mut lock(owner)), keeps_programs: false }
    }
}

impl ResidentWeights {
    /// Returns the memory that it holds, which a plan may count as free.
    pub fn held(&self) -> Held {
        let caches = [self.text.weights(), &self.pictures, self.image.weights()];
        Held {
            vram: self.text.allocated_bytes() + self.pictures.allocated_bytes() + self.image.allocated_bytes(),
            ram: caches.map(WeightCache::pinned_bytes).iter().sum(),
            last_budget: self.budget,
            upcast: self.image.weights().upcast_weights().collect(),
        }
    }

    pub fn has_run(&self, text: &Text) -> bool {
        text.encoders().iter().all(|encoder| self.encoders.iter().any(|id| id.ptr_eq(&Arc::downgrade(encoder))))
    }

    /// Frees whatever the plan has no place for while the prompt and the pictures are encoded.
    pub fn evict_for(&mut self, plan: &RenderPlan, text: &Text, io_uring: bool) {
        let method = |direct| Method { io_uring, direct };
        if !(plan.keeps_text_workspace() && self.text.runs(&plan.text.graph, &plan.text_plan)) {
            let cache = self.text.unload();
            cache.method = method(plan.is_text_direct);
            cache.trim(&plan.text_plan, &plan.persistent_text());
        }
        let fits = plan.keeps_workspaces || !plan.encodes;
        if !(fits && self.image.runs(&plan.image.graph, &plan.image_plan)) {
            let cache = self.image.unload();
            cache.method = method(plan.is_image_direct);
            cache.trim(&plan.image_plan, &plan.preloaded);
        }
        self.pictures.method.io_uring = io_uring;
        match plan.pictures.first() {
            Some((_, plan)) => self.pictures.trim(plan, &Vec::from_iter(plan.resident())),
            None => self.pictures.clear(),
        }
        self.encoders = text.encoders().iter().map(Arc::downgrade).collect();
    }

    pub fn free_workspaces(&mut self) {
        self.text.unload();
        self.image.unload();
    }
}

impl Drop for ResidentGuard<'_> {
    fn drop(&mut self) {
        if !self.keeps_programs {
            self.resident.free_workspaces();
        }
        if self.options.keep_transformer == Switch::Off {
            self.resident.image.unload().clear();
            self.resident.pictures.clear();
        }
        std::mem::swap(&mut *lock(self.owner), &mut self.resident);
    }
}
