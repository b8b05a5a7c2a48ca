//! Modules, their kernels, and the checks that a launch must pass.

use std::collections::HashMap;
use std::sync::Arc;

use super::queue::Work;
use super::{Context, Handle, unknown};
use crate::arch::{DEFAULT_SHARED_BYTES, MAX_BLOCK, MAX_BLOCK_THREADS, MAX_GRID, REGISTERS_PER_SM};
use crate::cubin::{self, Cubin};
use crate::decode::decode;
use crate::error::{Code, Result, ensure};
use crate::exec::{Defect, LANES, Launch, Program};
use crate::ptx::{self, Space};

pub struct Module {
    handle: Handle,
    ptx: ptx::Module,
    /// Registers per thread, by kernel; known only for a cubin.
    registers: HashMap<String, u32>,
    /// Where the `.global` and `.const` variables are, each in its own space.
    addresses: HashMap<String, u64>,
    constants: Vec<u8>,
}

struct Kernel {
    name: String,
    module: Arc<Module>,
    program: Program,
}

pub struct Function {
    kernel: Arc<Kernel>,
    max_dynamic_shared_bytes: u32,
}

/// What a kernel takes of an SM.
pub struct Resources {
    pub max_threads: u32,
    pub registers: u32,
    /// How many warps an SM has the registers for.
    pub resident_warps: u32,
    pub static_shared_bytes: u32,
    pub max_dynamic_shared_bytes: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct LaunchShape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// In blocks. `None` leaves it to the kernel.
    pub cluster: Option<[u32; 3]>,
    pub dynamic_shared_bytes: u32,
}

impl LaunchShape {
    /// In each block.
    pub(super) fn warps(&self) -> u32 {
        self.block.iter().product::<u32>().div_ceil(LANES as u32)
    }
}

/// A launch that is waiting its turn, with its parameters copied.
pub struct KernelCall {
    kernel: Arc<Kernel>,
    shape: LaunchShape,
    cluster: [u32; 3],
    parameters: Vec<u8>,
}

/// Launches that agree in this touch the same addresses.
pub(super) type Signature = (String, [u32; 3], [u32; 3], u32, Vec<u8>);

impl KernelCall {
    fn signature(&self) -> Signature {
        let LaunchShape { grid, block, dynamic_shared_bytes, .. } = self.shape;
        (self.kernel.name.clone(), grid, block, dynamic_shared_bytes, self.parameters.clone())
    }
}

impl Context {
    /// Loads a cubin, or PTX text.
    pub fn load_module(&mut self, image: &[u8]) -> Result<Handle> {
        let (arch, is_cubin) = (self.device.arch, image.starts_with(cubin::MAGIC));
        let (text, registers) = if is_cubin {
            Cubin::parse(image).map(|cubin| (cubin.ptx, cubin.registers))?
        } else {
            let text = str::from_utf8(image).map_err(|_| Code::InvalidImage.because("the image is no cubin or PTX"))?;
            (text.to_owned(), HashMap::new())
        };
        let ptx = ptx::Module::parse(text)?;
        let target = ptx.target;
        ensure!(!is_cubin || arch.runs_cubin(target), NoBinaryForGpu, "a cubin for {target} cannot run on {arch}");
        ensure!(arch.compiles_ptx(target), InvalidPtx, "PTX for {target} cannot be compiled for {arch}");

        let (mut addresses, mut constants) = (HashMap::new(), Vec::new());
        for variable in ptx.variables.iter().filter(|variable| variable.space != Space::Shared) {
            let mut contents = variable.initial.clone();
            contents.resize(variable.bytes as usize, 0);
            let address = if variable.space == Space::Const {
                let offset = constants.len().next_multiple_of(variable.align as usize);
                constants.resize(offset, 0);
                constants.extend(contents);
                offset as u64
            } else {
                let address = self.memory.allocate(contents.len())?;
                self.memory.upload(address, &contents).map(|()| address)?
            };
            addresses.insert(variable.name.clone(), address);
        }
        let handle = Handle::fresh();
        self.modules.insert(handle, Arc::new(Module { handle, ptx, registers, addresses, constants }));
        Ok(handle)
    }

    /// Waits for the device first, as a real driver does.
    pub fn unload_module(&mut self, handle: Handle) -> Result {
        self.complete_all()?;
        let module = self.modules.remove(&handle).ok_or_else(|| unknown("module", handle))?;
        self.functions.retain(|_, function| function.kernel.module.handle != handle);
        for variable in module.ptx.variables.iter().filter(|variable| variable.space == Space::Global) {
            self.memory.free(module.addresses[&variable.name]);
        }
        Ok(())
    }

    /// Decodes a kernel when it is first asked for, and rejects it if it uses anything that is not implemented.
    pub fn function(&mut self, module: Handle, name: &str) -> Result<Handle> {
        let is_wanted = |kernel: &Kernel| kernel.module.handle == module && kernel.name == name;
        if let Some((&handle, _)) = self.functions.iter().find(|(_, function)| is_wanted(&function.kernel)) {
            return Ok(handle);
        }
        let module = Arc::clone(self.modules.get(&module).ok_or_else(|| unknown("module", module))?);
        let program = decode(&module.ptx, name, &module.addresses)?;
        let fixed = program.static_shared_bytes;
        ensure!(fixed <= DEFAULT_SHARED_BYTES, InvalidPtx, "kernel {name} has {fixed} bytes of static shared memory");
        let (handle, kernel) = (Handle::fresh(), Arc::new(Kernel { name: name.into(), module, program }));
        self.functions.insert(handle, Function { kernel, max_dynamic_shared_bytes: DEFAULT_SHARED_BYTES - fixed });
        Ok(handle)
    }

    pub fn allow_dynamic_shared(&mut self, function: Handle, bytes: u32) -> Result {
        let arch = self.device.arch;
        let function = self.functions.get_mut(&function).ok_or_else(|| unknown("function", function))?;
        let Kernel { name, program, .. } = &*function.kernel;
        let most = arch.shared_per_block - program.static_shared_bytes;
        ensure!(
            bytes <= most,
            InvalidValue,
            "kernel {name}: {bytes} bytes of dynamic shared memory; {arch} allows {most}"
        );
        function.max_dynamic_shared_bytes = bytes;
        Ok(())
    }

    /// Plants a defect in every kernel whose name contains `text`.
    pub fn break_kernels(&mut self, text: &str, defect: Defect) {
        self.broken = Some((text.into(), defect));
    }

    /// From now on only the first and last blocks of a launch run, and no value means anything.
    pub fn sample_launches(&mut self) {
        self.memory.is_hollow = true;
    }

    pub(crate) fn resources(&self, function: Handle) -> Result<Resources> {
        let Function { kernel, max_dynamic_shared_bytes } = self.loaded(function)?;
        let registers = kernel.module.registers.get(&kernel.name).copied().unwrap_or(0);
        // Each quarter of an SM has a quarter of the registers, and gives them to warps in units of 256.
        let warps = 4 * (REGISTERS_PER_SM / 4 / (registers.max(1) * LANES as u32).next_multiple_of(256));
        let declared = kernel.module.ptx.functions[&kernel.name].max_threads.unwrap_or(MAX_BLOCK_THREADS);
        Ok(Resources {
            max_threads: declared.min(MAX_BLOCK_THREADS).min(warps * LANES as u32),
            registers,
            resident_warps: warps,
            static_shared_bytes: kernel.program.static_shared_bytes,
            max_dynamic_shared_bytes: *max_dynamic_shared_bytes,
        })
    }

    /// The size of each of a kernel's parameters.
    pub(crate) fn parameter_sizes(&self, function: Handle) -> Result<Vec<usize>> {
        Ok(self.loaded(function)?.kernel.program.parameters.iter().map(|&(_, bytes)| bytes as usize).collect())
    }

    pub fn launch(&mut self, function: Handle, shape: LaunchShape, arguments: &[&[u8]], stream: Handle) -> Result {
        let kernel = Arc::clone(&self.loaded(function)?.kernel);
        let name = &kernel.name;
        let cluster = self
            .check_shape(function, shape)
            .map_err(|error| error.code.because(format!("kernel {name}: {}", error.message)))?;
        let sizes = self.parameter_sizes(function)?;
        let matches = arguments.iter().map(|argument| argument.len()).eq(sizes.iter().copied());
        ensure!(matches, InvalidValue, "kernel {name} takes parameters of {sizes:?} bytes");
        let mut parameters = Vec::new();
        for (&(offset, _), argument) in kernel.program.parameters.iter().zip(arguments) {
            parameters.resize(offset as usize, 0);
            parameters.extend(*argument);
        }
        self.submit(
            stream,
            Work::Kernel { call: Arc::new(KernelCall { kernel, shape, cluster, parameters }), from_graph: false },
        )
    }

    /// Returns the shape of its clusters.
    pub(super) fn check_shape(&self, function: Handle, shape: LaunchShape) -> Result<[u32; 3]> {
        let LaunchShape { grid, block, dynamic_shared_bytes, .. } = shape;
        let within =
            |size: [u32; 3], most: [u32; 3]| size.iter().zip(most).all(|(size, most)| (1..=most).contains(size));
        ensure!(within(grid, MAX_GRID), InvalidValue, "a grid of {grid:?} is empty or exceeds {MAX_GRID:?}");
        ensure!(within(block, MAX_BLOCK), InvalidValue, "a block of {block:?} is empty or exceeds {MAX_BLOCK:?}");

        let ptx::Function { max_threads: declared, required_block, .. } = *self.declaration(function)?;
        let (threads, most) = (block.iter().product::<u32>(), declared.unwrap_or(u32::MAX).min(MAX_BLOCK_THREADS));
        let required = required_block.unwrap_or(block);
        ensure!(threads <= most, InvalidValue, "a block of {threads} threads exceeds its limit of {most}");
        ensure!(block == required, InvalidValue, "a block of {block:?} is not the required {required:?}");

        let Resources { max_threads, registers, max_dynamic_shared_bytes: allowed, .. } = self.resources(function)?;
        ensure!(
            threads <= max_threads,
            LaunchOutOfResources,
            "{threads} threads of {registers} registers do not fit an SM"
        );
        ensure!(
            dynamic_shared_bytes <= allowed,
            InvalidValue,
            "{dynamic_shared_bytes} bytes of dynamic shared memory exceed its \
             CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES of {allowed}"
        );
        self.cluster_of(function, shape)
    }

    pub(super) fn run_kernel(&mut self, call: &KernelCall, from_graph: bool) -> Result {
        let Kernel { name, module, program } = &*call.kernel;
        ensure!(self.modules.contains_key(&module.handle), LaunchFailed, "kernel {name}: its module was unloaded");
        let registers = module.registers.get(name).copied().or(module.ptx.functions[name].max_registers);
        let launch = Launch {
            name,
            module: &module.ptx,
            program,
            grid: call.shape.grid,
            block: call.shape.block,
            dynamic_shared_bytes: call.shape.dynamic_shared_bytes,
            cluster: call.cluster,
            // Hardware hands them out in eights.
            registers: registers.map(|count| count.next_multiple_of(8)),
            rules: self.rules,
            truncates: self.device.truncates,
            parameters: &call.parameters,
            constants: &module.constants,
            memory: &self.memory,
            count_traffic: self.report.is_some(),
            defect: self.broken.as_ref().and_then(|(text, defect)| name.contains(text).then_some(*defect)),
        };
        let counters = match self.memory.is_hollow {
            false => launch.run()?,
            true if self.sampled.insert(call.signature()) => launch.run_ends()?,
            true => return Ok(()),
        };
        let (arch, peak) = (self.device.arch, self.peak_charge);
        self.report.as_mut().map_or(Ok(()), |report| report.append(&launch, arch, from_graph, peak, &counters))
    }

    pub(super) fn declaration(&self, function: Handle) -> Result<&ptx::Function> {
        let Kernel { name, module, .. } = &*self.loaded(function)?.kernel;
        Ok(&module.ptx.functions[name])
    }

    fn loaded(&self, function: Handle) -> Result<&Function> {
        self.functions.get(&function).ok_or_else(|| unknown("function", function))
    }
}
