//! Turns one kernel's syntax tree into a [`Program`].
//!
//! Each instruction has a method that takes the modifiers and operands it understands and emits closures that carry it
//! out. Whatever a method leaves untaken is an error, so nothing is ever ignored.
//!
//! Closures capture register rows, and rows are assigned from live ranges, so a kernel is decoded twice: the first
//! pass only surveys its registers and shared variables, and the second builds on the resulting [`Layout`].

#![allow(clippy::redundant_closure, reason = "a closure can be marked to inline into each vector level")]

mod allocate;
mod bits;
mod bulk;
mod collective;
mod compare;
mod control;
mod convert;
mod float;
mod integer;
mod lanewise;
mod loops;
mod matrix;
mod mbarrier;
mod memory;
mod movement;
mod operands;
mod scope;
mod synchronise;
mod tcgen05;
mod wgmma;

use std::collections::HashMap;

use allocate::VirtualRegisters;
use scope::{Scope, Symbol};

use crate::arch::{Features, MAX_PARAMETER_BYTES};
use crate::error::{Code, Error, Result, ensure};
use crate::exec::{Action, Guard, Instruction, Machine, Members, Op, Outcome, Program, Slot, simd};
use crate::ptx::{self, Module, Operand, Statement};

/// Fails with the reason that an instruction is rejected; the caller adds which instruction.
type Decoded<T = ()> = std::result::Result<T, String>;

fn unimplemented<T>(what: &str) -> Decoded<T> {
    Err(format!("{what} is not implemented"))
}

/// Decodes the kernel `name`. `addresses` places the module's `.global` and `.const` variables.
pub fn decode(module: &Module, name: &str, addresses: &HashMap<String, u64>) -> Result<Program> {
    let kernel = module.functions.get(name).filter(|function| function.is_kernel);
    let kernel = kernel.ok_or_else(|| Code::NotFound.because(format!("the module has no kernel named {name}")))?;
    let in_kernel = |error: Error| error.code.because(format!("kernel {name}, {}", error.message));
    let body = module.body(kernel).map_err(in_kernel)?;
    let pass = |layout| Decoder::new(module, addresses, layout).kernel(kernel, &body).map_err(in_kernel);
    let survey = pass(Layout::default())?;
    Ok(pass(survey.layout())?.finish())
}

/// What the first pass learns. It runs with the default, which is good enough for closures that are thrown away.
#[derive(Default)]
struct Layout {
    rows: allocate::Rows,
    dynamic_shared_offset: u32,
}

struct Decoder<'a> {
    module: &'a Module,
    addresses: &'a HashMap<String, u64>,
    scopes: Vec<Scope<'a>>,
    registers: VirtualRegisters,
    storage: scope::Storage<'a>,
    instructions: Vec<Instruction>,
    lines: Vec<u32>,
    /// Where each label is. Until the whole kernel has been read, branches hold indices into this.
    labels: Vec<usize>,
    /// The lists of labels that `brx.idx` chooses from.
    jump_tables: HashMap<&'a str, Vec<&'a str>>,
    /// The functions being inlined, each with the label that its `ret` goes to.
    calls: Vec<(&'a str, usize)>,
    mma_positions: Vec<usize>,
    /// The condition code of `add.cc` and its kin.
    carry: Option<allocate::Virtual>,
    order_matters: bool,
    /// Whether the kernel's `tcgen05` instructions have `.cta_group::2`. They must all agree.
    paired: Option<bool>,
    current: Current<'a>,
}

/// What is left to take of the instruction being decoded, and what has been made of it so far.
#[derive(Default)]
struct Current<'a> {
    modifiers: Vec<&'a str>,
    operands: Vec<Operand<'a>>,
    guarded: bool,
    used_bytes: Option<u32>,
    steps: Vec<Action>,
    /// The registers that it names and that an asynchronous instruction may have borrowed.
    touched: Vec<Slot>,
    members: Option<Members>,
    may_block: bool,
    control: Option<Op>,
}

impl<'a> Decoder<'a> {
    fn new(module: &'a Module, addresses: &'a HashMap<String, u64>, layout: Layout) -> Self {
        Self {
            module,
            addresses,
            scopes: Vec::new(),
            registers: VirtualRegisters::new(layout.rows),
            storage: scope::Storage::new(layout.dynamic_shared_offset),
            instructions: Vec::new(),
            lines: Vec::new(),
            labels: Vec::new(),
            jump_tables: HashMap::new(),
            calls: Vec::new(),
            mma_positions: Vec::new(),
            carry: None,
            order_matters: false,
            paired: None,
            current: Current::default(),
        }
    }

    fn kernel(mut self, kernel: &'a ptx::Function, body: &[Statement<'a>]) -> Result<Self> {
        let mut scope = Scope::default();
        for parameter in &kernel.parameters {
            scope.define(&parameter.name, self.storage.place_parameter(parameter));
        }
        let bytes = self.storage.parameter_bytes();
        ensure!(bytes <= MAX_PARAMETER_BYTES, InvalidPtx, "{bytes} bytes of parameters exceed {MAX_PARAMETER_BYTES}");
        self.block(scope, body)?;
        self.push(Op::Exit, None, self.lines.last().copied().unwrap_or(1));
        for target in self.instructions.iter_mut().flat_map(|instruction| instruction.op.targets()) {
            *target = self.labels[*target];
        }
        Ok(self)
    }

    fn block(&mut self, mut scope: Scope<'a>, statements: &[Statement<'a>]) -> Result {
        for statement in statements {
            if let Statement::Label(name) = statement {
                scope.define(name, Symbol::Label(self.new_label()));
            }
        }
        self.scopes.push(scope);
        let mut used_bytes = None;
        for statement in statements {
            match statement {
                Statement::Block(inner) => self.block(Scope::default(), inner)?,
                Statement::Label(name) => {
                    if let Ok(Symbol::Label(label)) = self.resolve(name) {
                        self.place_label(label);
                    }
                }
                Statement::BranchTargets { name, labels } => drop(self.jump_tables.insert(name, labels.clone())),
                Statement::Registers { ty, name, count } => self.declare_registers(name, *ty, *count),
                Statement::Variable(variable) => self.declare_variable(variable),
                Statement::UsedBytes(mask) => used_bytes = Some(*mask),
                Statement::Instruction(instruction) => self.instruction(instruction, used_bytes.take())?,
            }
        }
        self.scopes.pop();
        Ok(())
    }

    fn instruction(&mut self, instruction: &ptx::Instruction<'a>, used_bytes: Option<u32>) -> Result {
        let ptx::Instruction { line, guard, mnemonic, operands } = instruction;
        let module = self.module;
        let reject = |reason| Code::InvalidPtx.because(format!("PTX line {line}: `{}`: {reason}", module.line(*line)));
        let mut parts = mnemonic.split('.');
        let opcode = parts.next().unwrap_or_default();
        self.current = Current {
            modifiers: parts.collect(),
            operands: operands.clone(),
            guarded: guard.is_some(),
            used_bytes,
            ..Current::default()
        };
        if opcode == "call" {
            let call = self.call().map_err(reject)?;
            return self.inline(call);
        }
        let guard = guard.as_ref().map(|guard| self.guard(guard)).transpose().map_err(reject)?;
        self.dispatch(opcode).and_then(|()| self.expect_nothing_left()).map_err(reject)?;

        let Current { mut steps, mut touched, members, may_block, control, .. } = std::mem::take(&mut self.current);
        touched.extend(self.registers.take_slots());
        if !touched.is_empty() {
            let line = *line;
            steps.insert(0, Box::new(move |machine| machine.touch(&touched, line)));
        }
        let op = control.unwrap_or_else(|| match members {
            _ if may_block => Op::Blocking { members, action: in_sequence(steps) },
            Some(members) => Op::Collective { members, action: in_sequence(steps) },
            None => Op::Independent(in_sequence(steps)),
        });
        self.push(op, guard, *line);
        Ok(())
    }

    fn dispatch(&mut self, opcode: &str) -> Decoded {
        let is_float =
            self.current.modifiers.last().and_then(|name| ptx::Type::named(name)).is_some_and(|t| t.is_float());
        match opcode {
            "add" | "sub" | "mul" | "fma" | "mad" if is_float => self.float_arithmetic(opcode),
            "min" | "max" if is_float => self.float_extremum(opcode == "max"),
            "neg" | "abs" if is_float => self.float_sign(opcode == "neg"),
            "div" if is_float => self.float_division(),
            "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh" => self.float_function(opcode),
            "copysign" => self.copysign(),

            "addc" | "subc" | "madc" => self.with_carry(&opcode[..3], true),
            "add" | "sub" | "mad" if self.current.modifiers.contains(&"cc") => self.with_carry(opcode, false),
            "add" | "sub" | "neg" => self.integer_sum(opcode),
            "mul" | "mad" => self.integer_product(opcode == "mad"),
            "div" | "rem" | "min" | "max" | "abs" => self.integer_ordered(opcode),
            "mul24" | "mad24" => self.product_24(opcode == "mad24"),
            "dp4a" => self.dot_product(),

            "and" | "or" | "xor" | "not" => self.logic(opcode),
            "lop3" => self.lop3(),
            "shl" | "shr" => self.shift(opcode == "shl"),
            "shf" => self.funnel_shift(),
            "bfe" => self.bit_field_extract(),
            "bfi" => self.bit_field_insert(),
            "bmsk" => self.bit_mask(),
            "szext" => self.sign_or_zero_extend(),
            "prmt" => self.permute(),
            "popc" | "clz" | "brev" | "bfind" => self.bit_count(opcode),

            "setp" => self.setp(),
            "set" => self.set(),
            "selp" => self.select(),
            "testp" => self.testp(),
            "cvt" => self.convert(),
            "mov" => self.mov(),
            "cvta" => self.convert_address(),
            "isspacep" => self.is_in_space(),

            "mapa" => self.map_address(),
            "ld" => self.load(),
            "st" => self.store(),
            "atom" | "red" => self.atomic(opcode == "atom"),
            "cp" if self.take("bulk") => self.bulk_copy(),
            "cp" if self.take("mbarrier") => self.arrive_after_copies(),
            "cp" => self.copy_async(),
            "createpolicy" => self.cache_policy(),
            "prefetch" => self.prefetch(),
            "pmevent" => self.profiler_event(),

            "shfl" => self.shuffle(),
            "vote" => self.vote(),
            "redux" => self.reduce(),
            "activemask" => self.active_mask(),
            "elect" => self.elect(),
            "wgmma" => self.wgmma(),
            "tcgen05" => self.tcgen05(),
            "mma" => self.mma(),
            "ldmatrix" => self.load_matrix(),
            "stmatrix" => self.store_matrix(),

            "mbarrier" => self.mbarrier(),
            "membar" | "fence" => self.fence(),
            "setmaxnreg" => self.set_register_count(),
            "nanosleep" => self.sleep(),
            "barrier" if self.take("cluster") => self.cluster_barrier(),

            "bra" => self.branch(),
            "brx" => self.switch(),
            "bar" | "barrier" => self.barrier(),
            "ret" | "exit" => self.leave(opcode == "ret"),
            "trap" => self.trap(),
            _ => unimplemented("this instruction"),
        }
    }

    /// Adds a step to the current instruction. The closure should be `#[inline(always)]`; see [`simd`].
    fn emit(&mut self, step: impl Fn(&mut Machine) -> Outcome + Send + Sync + 'static) {
        self.current.steps.push(simd::specialise(step));
    }

    /// Adds a step that is too rare or too serial to be worth vectorising.
    fn emit_scalar(&mut self, step: impl Fn(&mut Machine) -> Outcome + Send + Sync + 'static) {
        self.current.steps.push(Box::new(step));
    }

    /// Adds a step that cannot fail.
    fn emit_effect(&mut self, effect: impl Fn(&mut Machine) + Send + Sync + 'static) {
        self.emit_scalar(move |machine| {
            effect(machine);
            Ok(())
        });
    }

    /// Rejects the instruction unless the module's target is the `a` variant of one of these architectures.
    fn require_specific(&self, sms: &[u32]) -> Decoded {
        let target = self.module.target;
        if target.features == Features::Specific && sms.contains(&target.sm) {
            return Ok(());
        }
        let names = Vec::from_iter(sms.iter().map(|sm| format!("sm_{sm}a")));
        Err(format!("this needs {}, and the target is {target}", names.join(" or ")))
    }

    /// The same, for an instruction that the `f` variant has too.
    fn require_family(&self, sms: &[u32]) -> Decoded {
        let target = self.module.target;
        let is_of_family = target.features != Features::Portable && sms.contains(&(target.sm / 10 * 10));
        if is_of_family { Ok(()) } else { self.require_specific(sms) }
    }

    /// Rejects the instruction if the module's target is older than `sm`, as ptxas would.
    fn require(&self, sm: u32) -> Decoded {
        let target = self.module.target;
        if target.sm >= sm { Ok(()) } else { Err(format!("this needs sm_{sm} or later, and the target is {target}")) }
    }

    fn push(&mut self, op: Op, guard: Option<Guard>, line: u32) {
        self.instructions.push(Instruction { op, guard, in_main_loop: false });
        self.lines.push(line);
        self.registers.next_instruction();
    }

    fn new_label(&mut self) -> usize {
        self.labels.push(0);
        self.labels.len() - 1
    }

    fn place_label(&mut self, label: usize) {
        self.labels[label] = self.instructions.len();
        self.registers.pass_label();
    }

    fn layout(mut self) -> Layout {
        let mut backward = Vec::new();
        for (at, instruction) in self.instructions.iter_mut().enumerate() {
            backward
                .extend(instruction.op.targets().iter().filter(|&&target| target <= at).map(|&target| (target, at)));
        }
        Layout { rows: self.registers.allocate(&backward), dynamic_shared_offset: self.storage.static_shared_bytes() }
    }

    fn finish(mut self) -> Program {
        loops::mark_main_loops(&mut self.instructions, &self.mma_positions);
        Program {
            instructions: self.instructions,
            lines: self.lines,
            rows: self.registers.rows.total,
            preset_rows: self.registers.rows.presets,
            presets: self.registers.presets(),
            slots: self.registers.rows.slots,
            static_shared_bytes: self.storage.static_shared_bytes(),
            local_bytes: self.storage.local_bytes,
            parameters: self.storage.parameters,
            order_matters: self.order_matters || self.registers.reads_a_watched_register(),
        }
    }
}

fn in_sequence(steps: Vec<Action>) -> Action {
    match <[Action; 1]>::try_from(steps) {
        Ok([only]) => only,
        Err(steps) => Box::new(move |machine| steps.iter().try_for_each(|step| step(machine))),
    }
}
