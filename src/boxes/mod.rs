//! Layout by boxes, which is only text: a caption that cites each box as `<id>`, a space, and a JSON list of the boxes.

mod layout;
mod row;

use std::borrow::Cow;

pub use self::layout::Layout;
pub use self::row::{Row, holds_boxes};
use crate::base::message::{Setting, message};
use crate::{BoundingBox, Error, Kind, Request, Result};

/// Returns the prompt that the model reads: the request's own, with its boxes written in.
pub fn prompt_of(request: &Request, is_edit: bool) -> Cow<'_, str> {
    if request.boxes.is_empty() {
        return Cow::Borrowed(&request.prompt);
    }
    Layout::new(&request.prompt, &request.boxes, is_edit).with_citations(is_edit).to_string().into()
}

/// Reads each `\n` as a line break, unless the prompt holds boxes, whose JSON has escapes of its own.
pub fn unescaped(prompt: &str) -> String {
    if holds_boxes(prompt) { prompt.into() } else { prompt.replace("\\n", "\n") }
}

pub fn check(request: &Request, kind: Kind) -> Result<()> {
    let (count, most, boxes) = (request.boxes.len(), BoundingBox::MAX_COUNT, Setting::BOX);
    let fault = (1..).zip(&request.boxes).find_map(|(number, one)| Some((number, fault_in(one)?)));
    let refusal = match fault {
        _ if count == 0 => return Ok(()),
        _ if count > most => message!("{} gives {count} boxes, and the limit is {most}. Leave some out", boxes),
        Some((number, fault)) => message!("{}: box {number} {fault}", boxes),
        None if holds_boxes(&request.prompt) => {
            message!("the prompt holds boxes of its own. Add the others to its list, and leave out {}", boxes)
        }
        None if !kind.profile().long_captions => {
            message!("{kind} takes no {}. Say in the prompt where things go, or use FLUX 3", boxes)
        }
        None => return Ok(()),
    };
    Err(Error::request(refusal))
}

/// Returns the rest of a sentence about a box that cannot be used.
fn fault_in(BoundingBox { edges, text }: &BoundingBox) -> Option<String> {
    let ([top, left, bottom, right], grid) = (*edges, BoundingBox::GRID);
    let order = "The order is top, left, bottom, right";
    Some(if let Some(edge) = edges.iter().find(|&&edge| edge > grid) {
        format!("has an edge at {edge}. Use 0 to {grid}, whatever the picture's size in pixels")
    } else if top >= bottom {
        format!("has its top at {top}, which is not above its bottom at {bottom}. {order}")
    } else if left >= right {
        format!("has its left at {left}, which is not before its right at {right}. {order}")
    } else if text.trim().is_empty() {
        "has no text. Say what is in it".into()
    } else if text.len() > BoundingBox::MAX_TEXT_BYTES {
        format!("has more text than the limit of {} bytes. Shorten it", BoundingBox::MAX_TEXT_BYTES)
    } else {
        return None;
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(prompt: &str, boxes: &[&str], is_edit: bool) -> String {
        let boxes = boxes.iter().map(|text| text.parse().unwrap()).collect();
        prompt_of(&Request { boxes, ..Request::new("", prompt) }, is_edit).into()
    }

    // The lists are as Python's `json.dumps(rows, ensure_ascii=False)` writes them.
    #[test]
    fn boxes_are_cited_and_listed_as_the_model_was_trained_to_read_them() {
        assert_eq!(
            written("A street", &["0,10,500,1000: a sign: \"CAFÉ\nBAR\"", "600,0,900,300:a dog."], false),
            concat!(
                r#"A street. The picture has a sign: "CAFÉ BAR" <obj_1> and a dog <obj_2>. "#,
                r#"[{"id": "obj_1", "bbox": [0, 10, 500, 1000], "desc": "a sign: \"CAFÉ\nBAR\""}, "#,
                r#"{"id": "obj_2", "bbox": [600, 0, 900, 300], "desc": "a dog."}]"#
            )
        );
    }

    #[test]
    fn a_box_of_an_edit_is_new_content_in_the_target() {
        assert_eq!(
            written("Keep the room.", &["1,2,3,4:a lamp"], true),
            concat!(
                "Keep the room. Add a lamp <obj_1>. ",
                r#"[{"id": "obj_1", "from": "target", "src_bbox": null, "tgt_bbox": [1, 2, 3, 4], "desc": "a lamp"}]"#
            )
        );
    }

    #[test]
    fn a_box_that_the_prompt_cites_is_not_cited_again() {
        assert!(written("A cat <obj_1> asleep ", &["1,2,3,4:a cat"], false).starts_with("A cat <obj_1> asleep [{"));
        assert_eq!(written(" A cat ", &[], false), " A cat ");
    }
}
