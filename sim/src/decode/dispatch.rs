//! The table that sends each opcode to the method that decodes it.

use super::decoder::{Decoded, Decoder, unimplemented};
use crate::ptx;

impl Decoder<'_> {
    pub(super) fn dispatch(&mut self, opcode: &str) -> Decoded {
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
            "add" | "sub" | "neg" => self.integer_add(opcode),
            "mul" | "mad" => self.integer_multiply(opcode == "mad"),
            "div" | "rem" | "min" | "max" | "abs" => self.integer_ordered(opcode),
            "mul24" | "mad24" => self.multiply_24(opcode == "mad24"),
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
            "cvt" if self.take("pack") => self.convert_and_pack(),
            "cvt" if self.current.modifiers.contains(&"e2m1x2") => self.convert_e2m1(),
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
            "mma" if self.take("block_scale") => self.block_scaled_mma(),
            "mma" => self.mma(),
            "ldmatrix" => self.load_matrix(),
            "stmatrix" => self.store_matrix(),
            "movmatrix" => self.move_matrix(),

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
}
