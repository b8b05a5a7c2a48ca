//! Blackwell's `tcgen05`: tensor memory and the MMAs that accumulate in it.

use super::decoder::{Decoded, Decoder, inlined, unimplemented};
use super::mbarrier::OWN_SHARED;
use super::operands::immediate;
use crate::exec::mma::block_scales::Fp4Scaling;
use crate::exec::{Address, MmaKind, Tcgen05Mma, Tcgen05OperandA, TmemShape, TmemTransfer};
use crate::ptx::{Operand, Space, Type};

impl<'a> Decoder<'a> {
    pub(super) fn tcgen05(&mut self) -> Decoded {
        self.require_family(&[100])?;
        // They stop the compiler from moving instructions, which nothing here does.
        if self.take_any(&["fence::before_thread_sync", "fence::after_thread_sync"]).is_some() {
            return Ok(());
        } else if self.take("mma") {
            return self.tcgen05_mma();
        } else if self.take("cp") {
            return self.copy_scales();
        } else if self.take("commit") {
            return self.commit_mmas();
        }
        self.whole_warp()?;
        match self.expect(&["alloc", "dealloc", "relinquish_alloc_permit", "ld", "st", "wait::ld", "wait::st"])? {
            "alloc" => {
                let (cta_pair, space) = (self.cta_group()?, self.take_any(OWN_SHARED).map(|_| Space::Shared));
                let (ty, [result, count]) = (self.expect_type(&[Type::B32])?, self.operands()?);
                let (result, count) = (self.address(&result, space)?, self.source(&count, ty)?);
                self.current.may_block = true;
                self.emit_scalar(move |warp| warp.allocate_columns(result, count, cta_pair));
            }
            "dealloc" => {
                let (cta_pair, ty, [first, count]) =
                    (self.cta_group()?, self.expect_type(&[Type::B32])?, self.operands()?);
                let (first, count) = (self.source(&first, ty)?, self.source(&count, ty)?);
                self.emit_scalar(move |warp| warp.free_columns(first, count, cta_pair));
            }
            "relinquish_alloc_permit" => {
                self.cta_group()?;
                self.emit_effect(|warp| warp.relinquish_columns());
            }
            "ld" => {
                let (shape, count) = self.transfer_shape(2)?;
                let [d, address] = self.operands()?;
                let address = self.tmem_address(&address)?;
                let (registers, slots) = self.async_operands(|decoder| decoder.destinations(&d, count, Type::B32))?;
                let load = TmemTransfer { address, shape, registers };
                self.emit_scalar(move |warp| warp.load_tmem(&load, &slots));
            }
            "st" => {
                let (shape, count) = self.transfer_shape(1)?;
                let [address, a] = self.operands()?;
                let (address, registers) = (self.tmem_address(&address)?, self.sources(&a, count, Type::B32)?);
                let store = TmemTransfer { address, shape, registers };
                self.emit_scalar(move |warp| warp.store_tmem(&store));
            }
            wait => {
                let loads = wait == "wait::ld";
                self.emit_effect(move |warp| warp.wait_for_transfers(loads));
            }
        }
        Ok(())
    }

    /// Decodes `[d], a, b, idesc, {disable-output-lane}, enable-input-d`, where the masks may be left out.
    ///
    /// A block-scaled MMA has `[scale-A], [scale-B]` in place of the masks.
    fn tcgen05_mma(&mut self) -> Decoded {
        self.mma_positions.push(self.instructions.len());
        let cta_pair = self.cta_group()?;
        let kind = match self.expect(&["kind::f16", "kind::f8f6f4", "kind::i8", "kind::mxf4", "kind::mxf4nvf4"])? {
            "kind::f16" => MmaKind::F16,
            "kind::f8f6f4" => MmaKind::F8,
            "kind::i8" => self.require_specific(&[100]).map(|()| MmaKind::I8)?,
            kind => MmaKind::Fp4(self.fp4_scaling(kind)?),
        };
        let (mut disabled, mut scales) = (Vec::new(), None);
        if let MmaKind::Fp4(scaling) = kind {
            let [d, a, b, idesc, of_a, of_b, enable_input_d] = self.operands()?;
            scales = Some((scaling, [self.tmem_address(&of_a)?, self.tmem_address(&of_b)?]));
            self.current.operands = vec![d, a, b, idesc, enable_input_d];
        } else if let Some(Operand::Vector(_)) = self.current.operands.get(4) {
            let masks = self.current.operands.remove(4);
            disabled = self.sources(&masks, if cta_pair { 8 } else { 4 }, Type::B32)?;
        }
        let [d, a, b, idesc, enable_input_d] = self.operands()?;
        let op = Tcgen05Mma {
            kind,
            cta_pair,
            d: self.tmem_address(&d)?,
            a: match a {
                Operand::Address { .. } => Tcgen05OperandA::Tensor(self.tmem_address(&a)?),
                _ => Tcgen05OperandA::Descriptor(self.source(&a, Type::B64)?),
            },
            b: self.source(&b, Type::B64)?,
            idesc: self.source(&idesc, Type::B32)?,
            disabled,
            enable_input_d: self.source(&enable_input_d, Type::Pred)?,
        };
        match scales {
            Some((scaling, scales)) => inlined!(self.emit(), move |warp| warp.tcgen05_fp4_mma(&op, scaling, scales)),
            None => inlined!(self.emit(), move |warp| warp.tcgen05_mma(&op)),
        }
        Ok(())
    }

    fn fp4_scaling(&mut self, kind: &str) -> Decoded<Fp4Scaling> {
        self.expect(&["block_scale"])?;
        let size = self.take_any(&["block16", "block32", "scale_vec::4X", "scale_vec::2X"]);
        // A family target has only the spelling `.blockN`.
        if size.is_some_and(|size| size.starts_with("scale_vec")) {
            self.require_specific(&[100, 103])?;
        }
        match (kind, size) {
            ("kind::mxf4nvf4", Some("block16" | "scale_vec::4X")) => Ok(Fp4Scaling::Nvfp4),
            (_, Some("block32" | "scale_vec::2X")) | ("kind::mxf4", None) => Ok(Fp4Scaling::Mxfp4),
            _ => unimplemented("this form"),
        }
    }

    fn copy_scales(&mut self) -> Decoded {
        let cta_pair = self.cta_group()?;
        self.expect(&["32x128b"])?;
        self.expect(&["warpx4"])?;
        let [target, source] = self.operands()?;
        let (target, source) = (self.tmem_address(&target)?, self.source(&source, Type::B64)?);
        self.emit_scalar(move |warp| warp.copy_scales(target, source, cta_pair));
        Ok(())
    }

    fn commit_mmas(&mut self) -> Decoded {
        self.cta_group()?;
        self.expect(&["mbarrier::arrive::one"])?;
        self.expect_type(&[Type::B64])?;
        let cta_mask = self.trailing_operand("multicast::cluster", Type::B16)?;
        let (space, [mbarrier]) = (self.take("shared::cluster").then_some(Space::Cluster), self.operands()?);
        let mbarrier = self.address(&mbarrier, space)?;
        self.emit_scalar(move |warp| warp.commit_mmas(mbarrier, cta_mask));
        Ok(())
    }

    /// Takes `.cta_group`, and returns whether the instruction is for a CTA pair.
    fn cta_group(&mut self) -> Decoded<bool> {
        let cta_pair = self.expect(&["cta_group::1", "cta_group::2"])? == "cta_group::2";
        if *self.cta_pair.get_or_insert(cta_pair) == cta_pair {
            Ok(cta_pair)
        } else {
            Err("all tcgen05 instructions of a kernel must have the same .cta_group".into())
        }
    }

    /// Takes the shape of a load or store and its register count. `16x32bx2` has its split as operand `split_at`.
    fn transfer_shape(&mut self, split_at: usize) -> Decoded<(TmemShape, usize)> {
        self.expect_type(&[Type::B32])?;
        let repeats = self.take_with(|name| name.strip_prefix('x')?.parse::<u8>().ok().filter(|n| n.is_power_of_two()));
        let repeats = usize::from(repeats.ok_or("expected .x1, .x2, .x4 and so on up to .x128")?);
        match self.expect(&["32x32b", "16x32bx2", "16x256b"])? {
            "32x32b" => Ok((TmemShape::S32x32b, repeats)),
            "16x256b" if repeats <= 32 => Ok((TmemShape::S16x256b, 4 * repeats)),
            "16x256b" => Err("this shape goes up to .x32".into()),
            _ if self.current.operands.len() == 3 => {
                let split = immediate(&self.current.operands.remove(split_at))?;
                Ok((
                    TmemShape::S16x32bx2(usize::from(u16::try_from(split).map_err(|_| "the split is too large")?)),
                    repeats,
                ))
            }
            _ => Err("the offset between the halves is missing".into()),
        }
    }

    fn tmem_address(&mut self, operand: &Operand<'a>) -> Decoded<Address> {
        let &Operand::Address { base, offset } = operand else {
            return Err("expected an address in brackets".into());
        };
        Ok(Address { space: None, base: self.source(&Operand::Name(base), Type::B32)?, offset })
    }
}
