//! From a request to images: resolve it, plan its memory, and execute it.

pub mod execute;
mod job;
pub mod plan;
pub mod resolve;

use std::ops::ControlFlow;

use self::execute::Executor;
pub use self::job::{Images, Job};
use self::plan::{MemoryBudget, PlanReport, RenderPlan};
use self::resolve::{ModelCache, ModelFiles, ResolvedRequest, Source};
use crate::base::message::{Audience, Spell, message};
use crate::expand::{self, Draft, Expander};
use crate::flux::models::catalogue::{File, Tag};
use crate::flux::models::demo;
use crate::io::Ram;
use crate::store::{Store, Variants};
use crate::tensor::Backend;
use crate::tensor::cuda::{Cuda, Dispatcher};
use crate::{ByteSize, Download, Error, ErrorKind, Image, Options, Request, Result};

/// Renders requests on one device, which it opens when the first one needs it.
///
/// It keeps weights, workspaces and encoded prompts from one render to the next, until it is dropped, as far as
/// [`MemoryOptions`](crate::MemoryOptions) allow. Renders that overlap do not share weights.
pub struct Engine {
    pub(crate) executor: Executor,
    pub(crate) model_cache: ModelCache,
    pub(crate) expander: Expander,
}

impl Engine {
    /// Makes an engine that has not yet touched a file or a device.
    pub fn new(options: Options) -> Self {
        Self { executor: Executor::new(options), model_cache: ModelCache::default(), expander: Expander::default() }
    }

    /// Renders a request's whole batch. Use [`Self::prepare`] for warnings, progress, or each image as it is finished.
    pub fn render(&self, request: &Request) -> Result<Vec<Image>> {
        self.prepare(&self.expand(request)?)?.start(|_| ControlFlow::Continue(()))?.collect()
    }

    /// Checks a request and the headers of its files. It is quick, and refuses all that can be known to be wrong
    /// without a device. It downloads nothing, and asks no endpoint.
    pub fn prepare(&self, request: &Request) -> Result<Job<'_>> {
        self.job(request, &self.model_files(request)?)
    }

    /// Returns the request with its prompt rewritten by the endpoint in [`Options::expand`], if it has `expand` and passes
    /// the checks of [`Self::prepare`]. Any other request is returned as it is. [`Self::render`] calls this itself.
    ///
    /// It waits for the answer, and loads no weights. For FLUX 3 it may first download the system prompts.
    pub fn expand(&self, request: &Request) -> Result<Request> {
        let question = if request.expand { self.prepare(request)?.resolved.question } else { None };
        let Some(question) = question else { return Ok(request.clone()) };
        Ok(request.clone().with_caption(self.ask(&question.draft()?)?))
    }

    /// Returns the caption for a prompt. One that no request could hold is the endpoint's fault, and not the caller's.
    pub(crate) fn ask(&self, draft: &Draft) -> Result<String> {
        let caption = self.expander.ask(self.options(), draft)?;
        let checked = resolve::settings::check_prompt("the expanded prompt".into(), &caption);
        checked.map(|()| caption).map_err(|error| Error::new(ErrorKind::Expansion, message!("{}", error)))
    }

    /// Downloads whatever a tag lacks into the models folder. A pull that fails or is cancelled resumes the next time.
    pub fn pull(&self, model: &str, progress: impl FnMut(Download) -> ControlFlow<()>) -> Result<()> {
        if model == demo::NAME {
            return Ok(());
        }
        let store = self.store();
        store.pull(&store.files_to_pull(Tag::parse(model)?, &Variants::default())?, progress)
    }

    pub(crate) fn options(&self) -> &Options {
        &self.executor.options
    }

    pub(crate) fn store(&self) -> Store<'_> {
        Store::new(self.options())
    }

    pub(crate) fn model_files(&self, request: &Request) -> Result<ModelFiles<'_>> {
        ModelFiles::new(Source::find(&request.model, &self.store())?, request, self.store())
    }

    /// Checks all that can be checked before a download, and returns the model's name and the files to download.
    pub(crate) fn missing(&self, request: &Request) -> Result<(String, Vec<&'static File>)> {
        self.check_endpoint(request)?;
        let model_files = self.model_files(request)?;
        Ok((model_files.source.name(), ResolvedRequest::missing_files(request, &model_files)?))
    }

    /// Returns the request with a blank picture for each that its model needs and that it lacks.
    pub(crate) fn with_stand_ins(&self, request: &Request) -> Result<Request> {
        resolve::with_stand_ins(request, &self.model_files(request)?)
    }

    /// Prepares a request with generated weights in place of its tag's files.
    pub(crate) fn prepare_synthetic(&self, request: &Request) -> Result<Job<'_>> {
        let tag = Tag::parse(&request.model).map_err(|_| {
            Error::request(format_args!("--synthetic needs a tag such as flux2-klein:q8, not {:?}", request.model))
        })?;
        self.job(request, &ModelFiles::new(Source::Synthetic(tag), request, self.store())?)
    }

    /// Says how a request would run on the GPU that `card` describes. It needs no files and no prompt.
    pub(crate) fn plan(
        &self,
        request: &Request,
        card: impl FnOnce(&Self) -> Result<(MemoryBudget, Dispatcher)>,
    ) -> Result<PlanReport> {
        let (resolved, is_estimate) = self.resolve_with_shapes(request)?;
        let (budget, dispatcher) = card(self)?;
        if request.precision.is_four_bit() {
            dispatcher.check_precision(request.precision, "the card")?;
        }
        // The other warnings are about the picture, and a plan has no prompt.
        resolved.adapters.warnings.iter().for_each(|warning| log::warn!("{}", warning.spell(Audience::Command)));
        let plan = RenderPlan::new(&resolved, self.options(), &budget, Backend::Cuda(dispatcher.clone()));
        Ok(PlanReport::new(&plan, &budget, &dispatcher, &resolved, is_estimate))
    }

    /// Returns the open GPU, the model's name, and a request's graphs as that GPU would run them with no limit to
    /// its memory. It needs no files.
    pub(crate) fn graphs(&self, request: &Request, command: &str) -> Result<(&Cuda, String, RenderPlan)> {
        let ((resolved, _), device) = (self.resolve_with_shapes(request)?, self.executor.device()?);
        let no_gpu = || Error::request(format_args!("{command} times a GPU. Name one with --device"));
        let gpu = device.as_gpu().ok_or_else(no_gpu)?;
        device.check_precision(request.precision)?;
        let budget = MemoryBudget::of_card(ByteSize(1 << 40), Ram::now(), &self.options().memory);
        let plan = RenderPlan::new(&resolved, self.options(), &budget, device.backend());
        Ok((gpu, resolved.parameters.model, plan))
    }

    /// Resolves a request with shapes in place of the files that are not downloaded, and says whether there were any.
    fn resolve_with_shapes(&self, request: &Request) -> Result<(ResolvedRequest, bool)> {
        let request = &self.with_stand_ins(request)?;
        let mut model_files = self.model_files(request)?;
        let is_estimate = model_files.use_shapes_for_missing();
        Ok((self.resolve(request, &model_files)?, is_estimate))
    }

    fn job(&self, request: &Request, model_files: &ModelFiles) -> Result<Job<'_>> {
        self.check_endpoint(request)?;
        Ok(Job::new(&self.executor, self.resolve(request, model_files)?))
    }

    fn check_endpoint(&self, request: &Request) -> Result<()> {
        if request.expand { expand::check(&self.options().expand) } else { Ok(()) }
    }

    fn resolve(&self, request: &Request, model_files: &ModelFiles) -> Result<ResolvedRequest> {
        ResolvedRequest::new(&self.model_cache, request, model_files, self.options().kernels.attention)
    }
}
