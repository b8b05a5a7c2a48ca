//! What names mean: nested scopes of registers, labels and variables, and where variables are stored.

use std::borrow::Cow;
use std::collections::HashMap;

use super::allocate::Virtual;
use super::{Decoded, Decoder};
use crate::exec::{Preset, SHARED_BASE};
use crate::ptx::{Space, Type, Variable};

#[derive(Clone, Copy)]
pub enum Symbol {
    Register(Virtual),
    Special(Preset),
    /// `%clock` and its kin: these bits, from this one up, of a time that passes whenever it is read.
    Timer {
        bits: u32,
        shift: u32,
    },
    Label(usize),
    Variable {
        space: Space,
        address: u64,
    },
}

#[derive(Default)]
pub struct Scope<'a> {
    symbols: HashMap<Cow<'a, str>, Symbol>,
    /// `.reg .b32 %r<100>`, whose members become symbols when first named.
    families: Vec<(&'a str, u32, Type)>,
}

impl<'a> Scope<'a> {
    pub fn define(&mut self, name: &'a str, symbol: Symbol) {
        self.symbols.insert(name.into(), symbol);
    }

    fn family_of(&self, name: &str) -> Option<Type> {
        let is_member =
            |prefix, count| name.strip_prefix(prefix).and_then(|n| n.parse().ok()).is_some_and(|n: u32| n < count);
        self.families.iter().find(|&&(prefix, count, _)| is_member(prefix, count)).map(|&(_, _, ty)| ty)
    }
}

/// The memory that a kernel's own variables take.
#[derive(Default)]
pub struct Storage<'a> {
    pub parameters: Vec<(u32, u32)>,
    pub local_bytes: u32,
    shared_bytes: u32,
    dynamic_shared_align: u32,
    dynamic_shared_offset: u32,
    /// A module's shared variable takes room only in the kernels that name it.
    module_shared: HashMap<&'a str, Symbol>,
}

impl Storage<'_> {
    pub fn new(dynamic_shared_offset: u32) -> Self {
        Self { dynamic_shared_align: 1, dynamic_shared_offset, ..Self::default() }
    }

    pub fn parameter_bytes(&self) -> u32 {
        self.parameters.last().map_or(0, |(offset, bytes)| offset.saturating_add(*bytes))
    }

    pub fn static_shared_bytes(&self) -> u32 {
        self.shared_bytes.next_multiple_of(self.dynamic_shared_align)
    }

    pub fn place_parameter(&mut self, variable: &Variable) -> Symbol {
        let offset = append(&mut self.parameter_bytes(), variable);
        self.parameters.push((offset, variable.bytes));
        Symbol::Variable { space: Space::Param, address: offset.into() }
    }

    /// Places a variable in shared or local memory. The `.param`s of a call are local, since calls are inlined.
    fn place(&mut self, variable: &Variable) -> Symbol {
        if variable.space != Space::Shared {
            return Symbol::Variable { space: Space::Local, address: append(&mut self.local_bytes, variable).into() };
        }
        let offset = if variable.bytes == 0 {
            self.dynamic_shared_align = self.dynamic_shared_align.max(variable.align);
            self.dynamic_shared_offset
        } else {
            append(&mut self.shared_bytes, variable)
        };
        Symbol::Variable { space: Space::Shared, address: SHARED_BASE + u64::from(offset) }
    }
}

fn append(end: &mut u32, variable: &Variable) -> u32 {
    let offset = end.next_multiple_of(variable.align);
    *end = offset.saturating_add(variable.bytes);
    offset
}

impl<'a> Decoder<'a> {
    pub(super) fn declare_registers(&mut self, name: &'a str, ty: Type, count: Option<u32>) {
        let Some(scope) = self.scopes.last_mut() else { return };
        match count {
            Some(count) => scope.families.push((name, count, ty)),
            None => scope.define(name, Symbol::Register(self.registers.create(ty.bits()))),
        }
    }

    pub(super) fn declare_variable(&mut self, variable: &Variable) {
        let Some(scope) = self.scopes.last_mut() else { return };
        scope.symbols.insert(variable.name.clone().into(), self.storage.place(variable));
    }

    pub(super) fn resolve(&mut self, name: &'a str) -> Decoded<Symbol> {
        for scope in self.scopes.iter_mut().rev() {
            if let Some(&symbol) = scope.symbols.get(name) {
                return Ok(symbol);
            }
            if let Some(ty) = scope.family_of(name) {
                let symbol = Symbol::Register(self.registers.create(ty.bits()));
                scope.define(name, symbol);
                return Ok(symbol);
            }
        }
        if let Some(preset) = special(name) {
            return Ok(Symbol::Special(preset));
        }
        if let Some(preset) = cluster_special(name) {
            return self.require(90).map(|()| Symbol::Special(preset));
        }
        match name {
            "%clock64" | "%globaltimer" => return Ok(Symbol::Timer { bits: 64, shift: 0 }),
            "%clock" | "%globaltimer_lo" => return Ok(Symbol::Timer { bits: 32, shift: 0 }),
            "%clock_hi" | "%globaltimer_hi" => return Ok(Symbol::Timer { bits: 32, shift: 32 }),
            _ => {}
        }
        let variable = self.module.variables.iter().find(|variable| variable.name == name);
        let variable = variable.ok_or_else(|| format!("`{name}` is not declared, or is not implemented"))?;
        if let Some(&address) = self.addresses.get(name) {
            return Ok(Symbol::Variable { space: variable.space, address });
        }
        let symbol = self.storage.module_shared.get(name).copied().unwrap_or_else(|| self.storage.place(variable));
        self.storage.module_shared.insert(name, symbol);
        Ok(symbol)
    }
}

/// Splits a name such as `%tid.y`.
fn component(name: &str) -> Option<(&str, usize)> {
    let (vector, axis) = name.split_once('.')?;
    Some((vector, ["x", "y", "z"].iter().position(|&known| known == axis)?))
}

fn cluster_special(name: &str) -> Option<Preset> {
    Some(match (name, component(name)) {
        ("%cluster_ctarank", _) => Preset::Rank,
        ("%cluster_nctarank", _) => Preset::RankCount,
        (_, Some(("%clusterid", axis))) => Preset::ClusterIndex(axis),
        (_, Some(("%nclusterid", axis))) => Preset::ClusterCount(axis),
        (_, Some(("%cluster_ctaid", axis))) => Preset::IndexInCluster(axis),
        (_, Some(("%cluster_nctaid", axis))) => Preset::ClusterSize(axis),
        _ => return None,
    })
}

fn special(name: &str) -> Option<Preset> {
    let lanes = |below, own, above| Preset::LaneMask { below, own, above };
    if let Some((vector, axis)) = component(name) {
        return match vector {
            "%tid" => Some(Preset::ThreadIndex(axis)),
            "%ntid" => Some(Preset::BlockSize(axis)),
            "%ctaid" => Some(Preset::BlockIndex(axis)),
            "%nctaid" => Some(Preset::GridSize(axis)),
            _ => None,
        };
    }
    Some(match name {
        "%laneid" => Preset::LaneIndex,
        "%lanemask_lt" => lanes(true, false, false),
        "%lanemask_le" => lanes(true, true, false),
        "%lanemask_eq" => lanes(false, true, false),
        "%lanemask_ge" => lanes(false, true, true),
        "%lanemask_gt" => lanes(false, false, true),
        "%dynamic_smem_size" => Preset::DynamicSharedBytes,
        "WARP_SZ" => Preset::Constant(32),
        _ => return None,
    })
}
