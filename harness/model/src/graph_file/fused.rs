//! Finds how a graph file takes its fused projections apart, before any node is read.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::indices;
use super::json::Budget;

/// The name that a projection's weight and its bias share.
pub fn projection_of(tensor: &str) -> &str {
    [".weight", ".bias", "_bias"].iter().find_map(|end| tensor.strip_suffix(end)).unwrap_or(tensor)
}

/// For each [projection](projection_of) that the nodes take apart, whether they take every second output and not a run
/// of them. Once a conversion has split the gate off a fused projection, only this tells how to put it back.
pub fn alternating_projections(blocks: &[Value]) -> BTreeMap<String, bool> {
    let (mut found, budget) = (BTreeMap::new(), Budget::new());
    for nodes in blocks.iter().filter_map(|block| block["nodes"].as_array()) {
        // The tensor that each node's columns stem from, and those of them that have been taken apart.
        let (mut sources, mut seen) = (BTreeMap::<&str, &str>::new(), BTreeSet::new());
        for node in nodes {
            let own = node.as_object().into_iter().flat_map(|keys| keys.values());
            let own =
                own.map(|value| value.get(0).unwrap_or(value)).find(|value| value["tensor"].is_string());
            let inherited = node["inputs"][0].as_str().and_then(|input| sources.get(input).copied());
            let Some(source) = own.and_then(|matrix| matrix["tensor"].as_str()).or(inherited) else {
                continue;
            };
            sources.extend(node["name"].as_str().map(|name| (name, source)));
            let picks = own.map_or(&node["columns"], |matrix| &matrix["rows"]);
            if picks.is_array()
                && seen.insert(source)
                && let Ok(&[first, second, ..]) = indices::read(picks, &budget).as_deref()
                && matches!(second.checked_sub(first), Some(1 | 2))
            {
                found
                    .entry(projection_of(&crate::canonical_path(source)).to_owned())
                    .or_insert(second - first == 2);
            }
        }
    }
    found
}
