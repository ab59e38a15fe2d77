//! Content blocks, in both directions.

use agent_client_protocol::v1::schema::{
    ContentBlock, EmbeddedResourceResource as Resource, ImageContent,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use scopetree_host::util::is_high_control;
use scopetree_host::{Error, Image, Session};
use serde_json::Value;

const TITLE_CHARS: usize = 160;

/// A prompt's text, and its images, which are stored.
pub(crate) async fn read_prompt(
    session: &Session,
    content: Vec<ContentBlock>,
) -> Result<(String, Vec<Image>), Error> {
    let (mut text, mut attached, mut images) = (String::new(), String::new(), Vec::new());
    let mut follows_text = false;
    for block in content {
        let is_text = matches!(block, ContentBlock::Text(_));
        if std::mem::replace(&mut follows_text, is_text) && is_text {
            text += "\n\n";
        }
        match block {
            ContentBlock::Text(block) => text += &block.text,
            ContentBlock::ResourceLink(link) => text += &format!("[{}]({})", link.name, link.uri),
            ContentBlock::Image(image) => images.push(store(session, &image.data).await?),
            ContentBlock::Resource(embedded) => match embedded.resource {
                Resource::TextResourceContents(file) => {
                    // An editor sends a mention in the middle of a sentence this way.
                    text += &format!("<{}>", file.uri);
                    attached += &attachment(&file.uri, &file.text);
                }
                Resource::BlobResourceContents(file) => {
                    let named = |error: Error| {
                        Error::new(error.code(), format!("{}: {error}", title(&file.uri)))
                    };
                    images.push(store(session, &file.blob).await.map_err(named)?);
                }
                _ => return Err(Error::invalid("a resource must have text or an image")),
            },
            _ => return Err(Error::invalid("a prompt can have only text, images and resources")),
        }
    }
    if text.trim().is_empty() && images.is_empty() {
        return Err(Error::invalid("the prompt is empty"));
    }
    Ok((text + &attached, images))
}

async fn store(session: &Session, base64: &str) -> Result<Image, Error> {
    let data = BASE64_STANDARD.decode(base64.trim());
    let data = data.map_err(|error| Error::invalid(format!("an image is not base64: {error}")))?;
    session.store_image(data).await
}

/// The file cannot close its element, and so pass for the user's own words.
fn attachment(uri: &str, text: &str) -> String {
    let text = text.replace("</attachment", "&lt;/attachment");
    format!("\n\n<attachment name={}>\n{}\n</attachment>", Value::from(uri), text.trim_end())
}

/// A stored image, or a note if its file is gone.
pub(crate) async fn image_block(session: &Session, image: &Image) -> ContentBlock {
    match session.read_image(image).await {
        Ok(data) => {
            ContentBlock::Image(ImageContent::new(BASE64_STANDARD.encode(data), image.media_type()))
        }
        Err(error) => format!("[an image: {error}]").into(),
    }
}

/// Clients render Markdown, and a job's output should stay text.
pub(crate) fn code_block(text: &str) -> String {
    let longest = text.split(|character| character != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}\n{}\n{fence}", visible(text.trim_end()))
}

/// `text` on one short line.
pub(crate) fn title(text: &str) -> String {
    let line = visible(&text.split_whitespace().take(TITLE_CHARS).collect::<Vec<_>>().join(" "));
    match line.char_indices().nth(TITLE_CHARS) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line,
    }
}

/// Some clients print to a terminal, and no call should look like another when it is asked about.
fn visible(text: &str) -> String {
    let is_hidden = |c: char| c.is_control() && !"\n\t".contains(c) || is_high_control(c);
    text.replace("\r\n", "\n").replace(is_hidden, "\u{fffd}")
}
