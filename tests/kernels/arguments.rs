//! Each `#[repr(C)]` argument has the size of the kernel parameter that it mirrors.

use std::collections::{BTreeMap, BTreeSet};

use fluxcore::Precision;
use fluxcore::tensor::cuda::{Launch, Target, cubins};
use fluxcore::verify::{Spacing, cases};

/// Reads the size of each kernel's first parameter from the PTX that line information leaves in a cubin.
fn parameter_sizes(target: Target) -> BTreeMap<String, usize> {
    let mut sizes = BTreeMap::new();
    for module in cubins::EMBEDDED.iter().filter(|module| module.target == target) {
        for entry in String::from_utf8_lossy(&module.cubin()).split(".entry ").skip(1) {
            let (name, parameters) = entry.split_once('(').unwrap();
            let size = parameters.split_once("_param_0[").unwrap().1.split_once(']').unwrap().0;
            sizes.insert(name.to_owned(), size.parse().unwrap());
        }
    }
    sizes
}

#[test]
#[ignore = "needs the embedded kernels: run scripts/test"]
fn every_kernels_argument_has_the_size_of_its_parameter() {
    let (mut declared, mut checked) = (BTreeSet::new(), BTreeSet::new());
    for target in Target::all() {
        let (card, sizes) = (crate::card_of(target), parameter_sizes(target));
        let variants = Vec::from_iter(cases().iter().flat_map(|case| case.variants(&card, 0, Spacing::Near)));
        let precisions = [Precision::Exact, Precision::Int8, Precision::Fp8, Precision::Fp4, Precision::Int4];
        let peaks = precisions.map(|precision| Launch::peak(&card, precision, 1, 0));
        for launch in variants.iter().flat_map(|variant| variant.launches()).chain(peaks) {
            if let Some(&size) = sizes.get(&launch.kernel) {
                assert_eq!(size_of_val(&*launch.arguments), size, "{} on {target}", launch.kernel);
                checked.insert(launch.kernel);
            }
        }
        declared.extend(sizes.into_keys());
    }
    assert!(!declared.is_empty() && declared == checked, "{:?}", &declared - &checked);
}
