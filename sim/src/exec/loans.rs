//! Registers that an asynchronous instruction has borrowed: the operands of `wgmma` and the results of `tcgen05.ld`.
//!
//! The decoder gives a [`Slot`] to each register that such an instruction names, and makes every other instruction
//! that names one report it here. Rows would not do: they are reused as soon as a register is dead.

use super::ordering::{Queue, Ticket};
use super::{Machine, Outcome};

#[derive(Clone, Copy)]
pub struct Slot(pub u32);

/// What a register is lent as.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Role {
    #[default]
    Loaded,
    Multiplicand,
    /// Of a `wgmma` with this many columns.
    Accumulator(u16),
}

#[derive(Clone, Copy, Default)]
struct Loan {
    until: Ticket,
    role: Role,
    /// The last ordinary instruction to name the register: its PTX line, and which `wgmma.fence` must follow it.
    line: u32,
    fence: u32,
}

#[derive(Default)]
pub struct Loans {
    slots: Vec<Loan>,
    fences: u32,
}

impl Loans {
    pub fn new(slots: u32) -> Self {
        Self { slots: vec![Loan::default(); slots as usize], fences: 0 }
    }
}

impl Machine<'_> {
    /// An ordinary instruction, on PTX line `line`, reads or writes these registers.
    pub fn touch(&mut self, slots: &[Slot], line: u32) -> Outcome {
        let Loans { slots: loans, fences } = &mut self.status.loans;
        for slot in slots {
            let loan = &mut loans[slot.0 as usize];
            if !self.clock.outlasts(loan.until) {
                return Err(still_lent(*loan, self));
            }
            (loan.line, loan.fence) = (line, *fences + 1);
        }
        Ok(())
    }

    pub fn fence_registers(&mut self) {
        self.status.loans.fences += 1;
    }

    /// Lends registers until `ticket` is over. One `wgmma` may follow another in the same role without a wait.
    pub(super) fn lend(&mut self, slots: &[Slot], role: Role, ticket: Ticket) -> Outcome {
        let Loans { slots: loans, fences } = &mut self.status.loans;
        let needs_fence = ticket.queue() == Queue::Wgmma;
        if needs_fence && *fences == 0 {
            return Err(self.misuse("a wgmma.fence is missing before the warp's first wgmma"));
        }
        for slot in slots {
            let loan = &mut loans[slot.0 as usize];
            if (loan.role != role || !needs_fence) && !self.clock.outlasts(loan.until) {
                return Err(still_lent(*loan, self));
            } else if needs_fence && loan.fence > *fences {
                let cause = format!("PTX line {} touched one of its registers; a wgmma.fence is missing", loan.line);
                return Err(self.misuse(cause));
            }
            (loan.until, loan.role) = (ticket, role);
        }
        Ok(())
    }
}

#[cold]
fn still_lent(loan: Loan, machine: &Machine) -> Box<super::Fault> {
    machine.misuse(match loan.role {
        Role::Loaded => "it touches a register that a tcgen05.ld is still filling; a tcgen05.wait::ld is missing",
        Role::Multiplicand => "it touches an A fragment of a wgmma in flight; a wgmma.wait_group is missing",
        Role::Accumulator(_) => "it touches an accumulator of a wgmma in flight; a wgmma.wait_group is missing",
    })
}
