//! Chooses the model of a GPU in an NCCL topology.

use super::xml_attributes::{self as attributes, refusal};
use super::xml_gpus::{NVIDIA, Slot};
use crate::machine::assumptions::{Assumptions, Topic};
use crate::machine::catalog::{self, Product};
use crate::machine::error::MachineError;
use crate::machine::model::Model;
use crate::machine::model_table::known;

/// `hinted` is what `--gpu` names, and `capability` is what the `sm` attribute says.
pub(super) fn choose(
    slot: &Slot,
    capability: Option<(u32, u32)>,
    hinted: Option<Product>,
    assumptions: &mut Assumptions,
) -> Result<Product, MachineError> {
    if let Some(maker) = other_maker(slot)? {
        let Some(product) = hinted else {
            return Err(refusal(
                slot.pci,
                format!(
                    "this GPU is not NVIDIA's ({maker}), and only NVIDIA GPUs are simulated; give --gpu to put one in its place"
                ),
            ));
        };
        let key = product.model.key;
        assumptions.add(Topic::Other, format!("A GPU that is not NVIDIA's ({maker}) is replaced by the {key}, without its links to other GPUs."));
        return Ok(product);
    }

    let id = attributes::hex(slot.pci, "device")?;
    let has_c2c = slot
        .gpu
        .is_some_and(|gpu| gpu.children().any(|child| child.has_tag_name("c2c")));
    let product = match id.map(catalog::by_device_id).unwrap_or_default()[..] {
        [product] => product,
        [product, other, ..] => {
            assumptions.add(Topic::Model, format!("A GPU is taken to be the {}, although the {} has the same device id; set it with --gpu.", product.name, other.name));
            product
        }
        [] => match hinted {
            Some(product) => product,
            None => guess(slot, id, capability, has_c2c, assumptions),
        },
    };
    if has_c2c && product.model.family.c2c.is_none() {
        assumptions.add(Topic::HostLink, format!("The <c2c> link is left out because the {} has none, so host copies go over PCIe; give --gpu gh200 or gb200 to keep it.", product.model.key));
    }
    Ok(product)
}

/// What shows that another maker built the GPU. RCCL's dumps have a `gcn` attribute.
fn other_maker(slot: &Slot) -> Result<Option<String>, MachineError> {
    Ok(match attributes::hex(slot.pci, "vendor")? {
        Some(NVIDIA) => None,
        Some(vendor) => Some(format!("its vendor is {vendor:#06x}")),
        None if slot.gpu.is_some_and(|gpu| gpu.has_attribute("gcn")) => {
            Some("it has RCCL's gcn attribute".into())
        }
        None => None,
    })
}

fn guess(
    slot: &Slot,
    id: Option<u32>,
    capability: Option<(u32, u32)>,
    has_c2c: bool,
    assumptions: &mut Assumptions,
) -> Product {
    let is_gen5 = slot
        .pci
        .attribute("link_speed")
        .is_some_and(|speed| speed.starts_with("32"));
    let (model, reason) = match capability {
        _ if has_c2c => (
            Model::nearest_with_c2c("", capability.unwrap_or((9, 0))),
            "the nearest that has C2C",
        ),
        Some(capability) => (Model::nearest("", capability), "the nearest to its sm"),
        // Only clouds' training machines come with hint files.
        None if is_gen5 => (known("h100"), "the usual Gen5 card in a cloud"),
        None => (known("a100"), "the usual card in a cloud"),
    };
    let seen = match id {
        Some(id) => format!("the unknown device id {id:#06x}"),
        None => "no device id".into(),
    };
    assumptions.add(
        Topic::Model,
        format!(
            "A GPU with {seen} is taken to be the {} with {} GiB, {reason}; set it with --gpu.",
            model.key, model.memory_gib
        ),
    );
    Product::of(model)
}
