//! The weights and programs that an engine keeps between renders.

use std::sync::Arc;

use super::encodings::EncoderId;
use super::plan::RenderPlan;
use super::{Engine, lock};
use crate::flux::encoder::Text;
use crate::graph::{Depot, Graph, Plan, Program};
use crate::io::reader::Method;
use crate::tensor::Device;
use crate::{Result, Switch};

/// A network's weights, and perhaps the program that last ran them, with its arena and CUDA graphs.
#[derive(Default)]
pub struct Network {
    /// Empty while the program has them.
    depot: Depot,
    program: Option<Program>,
}

impl Network {
    pub fn has_program(&self) -> bool {
        self.program.is_some()
    }

    pub fn weights(&self) -> &Depot {
        self.program.as_ref().map_or(&self.depot, Program::depot)
    }

    /// Frees the program, whose graphs hold the addresses of the weights, so that these may change.
    pub fn unload(&mut self) -> &mut Depot {
        if let Some(program) = self.program.take() {
            self.depot = program.unload();
        }
        &mut self.depot
    }

    /// The kept program, with this graph's constants, or else a new one. Its resident weights must be loaded.
    pub fn compile(&mut self, device: &dyn Device, graph: &Graph, plan: &Plan) -> Result<&mut Program> {
        match self.program.as_mut().filter(|program| program.runs(graph, plan)) {
            Some(program) => program.write_constants(graph)?,
            None => self.program = Some(Program::new(device, graph, plan, self.unload())?),
        }
        Ok(self.program())
    }

    /// Only after [`Self::compile`].
    pub fn program(&mut self) -> &mut Program {
        self.program.as_mut().expect("it has been compiled")
    }

    fn runs(&self, graph: &Graph, plan: &Plan) -> bool {
        self.program.as_ref().is_some_and(|program| program.runs(graph, plan))
    }

    fn charge(&self) -> usize {
        self.weights().charge() + self.program.as_ref().map_or(0, Program::arena_charge)
    }
}

#[derive(Default)]
pub struct Kept {
    pub text: Network,
    /// The VAE's encoder.
    pub pictures: Depot,
    /// The transformer, its adapters and the VAE's decoder.
    pub image: Network,
    /// The VRAM that the last plan could spend.
    pub budget: Option<usize>,
    /// The text encoders that ran last.
    encoders: Vec<EncoderId>,
}

/// One render's sole use of what is kept. It goes back to the engine when this is dropped.
pub struct Lease<'a> {
    pub engine: &'a Engine,
    pub kept: Kept,
    /// Whether the programs are worth keeping, and no work on them has stopped midway.
    pub keeps_programs: bool,
}

impl<'a> Lease<'a> {
    pub fn new(engine: &'a Engine) -> Self {
        Self { engine, kept: std::mem::take(&mut lock(&engine.kept)), keeps_programs: false }
    }
}

impl Kept {
    /// The VRAM and the RAM that it holds, which a plan may count as free.
    pub fn held(&self) -> (usize, usize) {
        let depots = [self.text.weights(), &self.pictures, self.image.weights()];
        (
            self.text.charge() + self.pictures.charge() + self.image.charge(),
            depots.map(Depot::parked_bytes).iter().sum(),
        )
    }

    pub fn has_run(&self, text: &Text) -> bool {
        text.encoders().iter().all(|encoder| self.encoders.iter().any(|id| id.ptr_eq(&Arc::downgrade(encoder))))
    }

    /// Frees whatever the plan has no place for while the prompt and the pictures are encoded.
    pub fn make_room(&mut self, plan: &RenderPlan, text: &Text, io_uring: bool) {
        let [text_method, image_method] = plan.direct.map(|direct| Method { io_uring, direct });
        if !(plan.keeps_text_workspace() && self.text.runs(&plan.text.graph, &plan.text_plan)) {
            let depot = self.text.unload();
            depot.method = text_method;
            depot.trim(&plan.text_plan, &plan.lasting_text());
        }
        let has_room = plan.keeps_workspaces || !plan.encodes;
        if !(has_room && self.image.runs(&plan.image.graph, &plan.image_plan)) {
            let depot = self.image.unload();
            depot.method = image_method;
            depot.trim(&plan.image_plan, &plan.early);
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

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if !self.keeps_programs {
            self.kept.free_workspaces();
        }
        if self.engine.options.memory.keep_transformer == Switch::Off {
            self.kept.image.unload().clear();
            self.kept.pictures.clear();
        }
        std::mem::swap(&mut *lock(&self.engine.kept), &mut self.kept);
    }
}
