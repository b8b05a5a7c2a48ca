//! The layer that CLIP and SigLIP share: attention and an MLP, each after a LayerNorm, with biases.

use crate::Result;
use crate::flux::nn::linear::LinearLayer;
use crate::flux::nn::lora::Target;
use crate::graph::Graph;
use crate::io::Checkpoint;
use crate::tensor::op::{Activation, NormKind, RowNorm};
use crate::tensor::{HostTensor, View};

pub struct ClipLayer {
    attention_norm: LayerNorm,
    pub qkv: LinearLayer,
    pub attention_out: LinearLayer,
    mlp_norm: LayerNorm,
    mlp: [LinearLayer; 2],
}

/// The names of the tensors within one layer.
pub struct ClipLayerNames {
    /// The names of Q, K and V: one layer for each, or the stem of one weight and one bias for all three.
    pub qkv: &'static [&'static str],
    pub attention_out: &'static str,
    pub norms: [&'static str; 2],
    pub mlp: [&'static str; 2],
}

impl ClipLayerNames {
    pub const TRANSFORMERS: Self = Self {
        qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        attention_out: "self_attn.out_proj",
        norms: ["layer_norm1", "layer_norm2"],
        mlp: ["mlp.fc1", "mlp.fc2"],
    };
}

/// A LayerNorm in the form of a modulation, whose scale is the gain less one.
pub struct LayerNorm {
    shift: HostTensor,
    scale: HostTensor,
    epsilon: f32,
}

impl LayerNorm {
    pub fn read(file: &Checkpoint, name: &str, width: usize, epsilon: f32) -> Result<Self> {
        let less_one = |[gain]: [Vec<f32>; 1]| gain.iter().map(|gain| gain - 1.0).collect();
        let scale = HostTensor::derive(width, [file.tensor(&format!("{name}.weight"), &[width])?], less_one);
        Ok(Self { shift: file.tensor(&format!("{name}.bias"), &[width])?, scale, epsilon })
    }

    pub fn apply(&self, g: &mut Graph, x: View, out: View) -> View {
        let kind = NormKind::Modulated { shift: g.vector(&self.shift), scale: g.vector(&self.scale) };
        g.push(RowNorm::new(x, kind, self.epsilon, out))
    }

    pub fn target(&self) -> Target {
        Target::norm(&self.scale, Some(&self.shift))
    }
}

impl ClipLayer {
    pub fn read(
        file: &Checkpoint,
        layer: &str,
        names: &ClipLayerNames,
        [width, mlp]: [usize; 2],
        epsilon: f32,
    ) -> Result<Self> {
        let name = |part: &str| format!("{layer}.{part}");
        let dense = |part: &str, shape| LinearLayer::read(file, &name(part), shape, true);
        let qkv = match names.qkv {
            [fused] => LinearLayer {
                weights: vec![file.tensor(&name(&format!("{fused}_weight")), &[3 * width, width])?],
                bias: Some(file.tensor(&name(&format!("{fused}_bias")), &[3 * width])?),
            },
            each => LinearLayer::stack(each.iter().map(|part| dense(part, [width; 2])))?,
        };
        Ok(Self {
            attention_norm: LayerNorm::read(file, &name(names.norms[0]), width, epsilon)?,
            qkv,
            attention_out: dense(names.attention_out, [width; 2])?,
            mlp_norm: LayerNorm::read(file, &name(names.norms[1]), width, epsilon)?,
            mlp: [dense(names.mlp[0], [mlp, width])?, dense(names.mlp[1], [width, mlp])?],
        })
    }

    /// Adds the layer to `stream`. `attend(g, qkv, out)` is its attention.
    pub fn add_to(&self, g: &mut Graph, stream: View, activation: Activation, attend: impl Fn(&mut Graph, View, View)) {
        let [x, attended] = [stream.cols, self.attention_out.cols()].map(|cols| g.activation(stream.rows, cols));
        self.attention_norm.apply(g, stream, x);
        let qkv = self.qkv.apply(g, x, Activation::Identity);
        attend(g, qkv, attended);
        self.attention_out.add_to(g, attended, None, stream);

        self.mlp_norm.apply(g, stream, x);
        let hidden = self.mlp[0].apply(g, x, activation);
        self.mlp[1].add_to(g, hidden, None, stream);
    }

    /// Returns its adapter targets, each with its name.
    pub fn targets(&self, names: &ClipLayerNames) -> impl Iterator<Item = (&'static str, Target)> {
        let qkv =
            (0..).zip(names.qkv).map(|(part, &name)| (name, Target::layer(&self.qkv).share(part, names.qkv.len())));
        let layers =
            [(names.attention_out, &self.attention_out)].into_iter().chain(names.mlp.into_iter().zip(&self.mlp));
        let norms = names.norms.into_iter().zip([self.attention_norm.target(), self.mlp_norm.target()]);
        qkv.chain(layers.map(|(name, layer)| (name, Target::layer(layer)))).chain(norms)
    }
}
