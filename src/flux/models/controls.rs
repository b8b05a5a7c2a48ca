//! The ControlNets of a render. Each picture has a phase of the step, and those of one ControlNet share their sums.

use std::ptr;

use super::{Condition, Conditioning, ControlInput};
use crate::flux::nn::encoder::TextEmbeddings;
use crate::flux::nn::transformer::{ControlContext, ControlNet, Positions, StepInput, Transformer};
use crate::graph::{Graph, Phase};
use crate::tensor::View;

pub struct Controls<'a>(Vec<Network<'a>>);

struct Network<'a> {
    network: &'a ControlNet,
    modulations: View,
    /// Each of its pictures' index among the conditions, and its context.
    pictures: Vec<(usize, ControlContext)>,
}

impl<'a> Controls<'a> {
    /// Computes all that does not depend on the latent. `inputs` has the place of each condition.
    pub fn prepare(
        g: &mut Graph,
        conditioning: &'a Conditioning,
        inputs: &[Option<View>],
        text: TextEmbeddings,
        positions: &Positions,
        times: View,
        guidance: f32,
    ) -> Self {
        let mut networks = Vec::<Network>::new();
        for (index, (condition, picture)) in conditioning.0.iter().zip(inputs).enumerate() {
            let (Condition::Control(_, control), &Some(picture)) = (condition, picture) else { continue };
            let ControlInput { ref network, scale, mode, .. } = *control;
            let picture = (index, network.prepare(g, text, positions, picture, mode, scale));
            match networks.iter_mut().find(|known| ptr::eq(known.network, &**network)) {
                Some(known) => known.pictures.push(picture),
                None => {
                    let modulations = network.modulations(g, text, times, guidance);
                    networks.push(Network { network, modulations, pictures: vec![picture] });
                }
            }
        }
        Self(networks)
    }

    /// Returns each ControlNet's table of modulations.
    pub fn modulations(&self) -> impl Iterator<Item = View> {
        self.0.iter().map(|network| network.modulations)
    }

    /// Returns the step's [residuals](StepInput::residuals). `modulations` has the step's row of each table.
    pub fn forward(
        &self,
        g: &mut Graph,
        transformer: &Transformer,
        input: StepInput,
        modulations: &[View],
    ) -> Vec<(usize, View)> {
        let mut by_block = Vec::new();
        for (Network { network, pictures, .. }, &modulations) in self.0.iter().zip(modulations) {
            let residuals = network.new_residuals(g, transformer, input.context.drawn_tokens());
            for (index, context) in pictures {
                g.in_phase(Phase::Control(*index), |g| network.forward(g, input, context, modulations, &residuals));
            }
            by_block.extend(residuals.by_block);
        }
        by_block
    }
}
