//! Puts the user's boxes back into an answer. A language model may move, rename or forget them.

use super::answer::Fault;
use crate::boxes::{Layout, Row, holds_boxes};

/// The intersection over union from which a row of the answer is one of the user's under another name.
const SAME_BOX: f64 = 0.9;

/// Returns the answer with each of the boxes of `asked`, as they were but for their descriptions. The rows that the
/// language model added follow, if they are sound and cited.
pub fn with_boxes(answer: String, asked: &Layout, references: usize) -> Result<String, Fault> {
    if asked.rows.is_empty() {
        return Ok(answer);
    }
    let Layout { mut caption, rows: mut offered } = read(&answer);
    if caption.is_empty() {
        return Err(Fault::empty());
    }
    let mut rows = asked.rows.clone();
    for row in &mut rows {
        let is_renamed =
            |other: &Row| overlap(row, other) >= SAME_BOX && asked.rows.iter().all(|own| own.id() != other.id());
        let same = offered.iter().position(|other| other.id() == row.id());
        if let Some(same) = same.or_else(|| offered.iter().position(is_renamed)).map(|index| offered.remove(index)) {
            caption = caption.replace(&same.citation(), &row.citation());
            if !same.description().is_empty() {
                row.set("desc", same.description());
            }
        }
    }
    for added in offered {
        if rows.iter().any(|row| row.id() == added.id()) {
            continue;
        }
        if added.is_sound(references) && caption.contains(&added.citation()) {
            rows.push(added);
        } else {
            caption = caption.replace(&format!(" {}", added.citation()), "");
        }
    }
    Ok(Layout { caption, rows }.with_citations(references > 0).to_string())
}

/// Reads an answer whose list may be in a code fence, be followed by remarks, or be broken, and is then dropped.
fn read(answer: &str) -> Layout {
    let answer = answer.replace("```json", "").replace("```", "");
    Layout::parse(&answer[..answer.rfind(']').map_or(0, |last| last + 1)]).unwrap_or_else(|| {
        let end = Layout::list_starts(&answer).next().or(answer.find('{')).filter(|_| holds_boxes(&answer));
        Layout { caption: answer[..end.unwrap_or(answer.len())].trim().into(), rows: vec![] }
    })
}

fn overlap(a: &Row, b: &Row) -> f64 {
    let Some((a, b)) = a.edges().zip(b.edges()) else { return 0.0 };
    let area = |[top, left, bottom, right]: [f64; 4]| (bottom - top).max(0.0) * (right - left).max(0.0);
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    shared / (area(a) + area(b) - shared)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn restored(answer: &str, references: usize) -> String {
        let asked = Layout::new("a beach", &["100,100,500,500:a kite".parse().unwrap()], references > 0);
        with_boxes(answer.into(), &asked, references).unwrap()
    }

    #[test]
    fn a_box_that_was_moved_or_renamed_returns_with_its_new_description() {
        let expected = r#"A kite <obj_1>. [{"id": "obj_1", "bbox": [100, 100, 500, 500], "desc": "A red kite"}]"#;
        for answer in [
            r#"A kite <obj_1>. [{"id":"obj_1","bbox":[0,0,50,50],"desc":"A red kite"}]"#,
            r#"A kite <kite_1>. [{"id":"kite_1","bbox":[100,100,500,510],"desc":"A red kite"}]"#,
            "A kite <obj_1>.\n```json\n[\n{\"id\":\"obj_1\",\"bbox\":null,\"desc\":\"A red kite\"}]\n```\nEnjoy!",
        ] {
            assert_eq!(restored(answer, 0), expected);
        }
    }

    #[test]
    fn a_box_that_was_forgotten_or_broken_returns_as_it_was_and_is_cited() {
        let list = r#"[{"id": "obj_1", "bbox": [100, 100, 500, 500], "desc": "a kite"}]"#;
        for answer in ["Sand.", r#"Sand. [{"id": "obj_1", "bbox": [1, 2, 3, 4], "desc": "a "kite""}]"#] {
            assert_eq!(restored(answer, 0), format!("Sand. The picture has a kite <obj_1>. {list}"));
        }
    }

    #[test]
    fn added_boxes_stay_only_if_they_are_sound_and_cited() {
        let row = |id: &str, from: &str, source: &str| {
            format!(r#"{{"id": "{id}", "from": "{from}", "src_bbox": {source}, "tgt_bbox": null, "desc": "It"}}"#)
        };
        let rows = [
            row("dog_1", "ref_image_0", "[600, 0, 900, 300]"),
            row("cat_1", "ref_image_1", "[600, 0, 900, 300]"),
            row("hen_1", "ref_image_0", "[0.1, 0.1, 0.5, 0.5]"),
            row("owl_1", "ref_image_0", "[600, 0, 900, 300]"),
        ];
        let answer = format!("Swap a dog <dog_1>, a cat <cat_1> and a hen <hen_1> for <obj_1>. [{}]", rows.join(","));
        let own = r#"{"id": "obj_1", "from": "target", "src_bbox": null, "tgt_bbox": [100, 100, 500, 500], "desc": "a kite"}"#;
        assert_eq!(
            restored(&answer, 1),
            format!("Swap a dog <dog_1>, a cat and a hen for <obj_1>. [{own}, {}]", rows[0])
        );
    }
}
