// Has one of Microsoft's compilers compile some HLSL files, with wgpu's options. It leaves FILE.said for each, which is
// empty or has the refusal.
// usage: microsoft.exe d3dcompiler_47.dll|dxcompiler.dll FILE...

#define COBJMACROS
#define INITGUID
#include <d3dcompiler.h>
#include <stdio.h>
#include <windows.h>

// MinGW has no header for DXC, so its methods are called by their places in their tables.
#define METHOD(object, place, ...) ((HRESULT(WINAPI *)(void *, __VA_ARGS__))(*(void ***)(object))[place])
DEFINE_GUID(DXC, 0x73e22d93, 0xe6ce, 0x47f3, 0xb5, 0xbf, 0xf0, 0x66, 0x4f, 0x39, 0xc1, 0xb0);
DEFINE_GUID(DXC_COMPILER3, 0x228b4687, 0x5a6a, 0x4730, 0x90, 0x0c, 0x97, 0x02, 0xb2, 0x20, 0x3f, 0x54);
DEFINE_GUID(DXC_RESULT, 0x58346cda, 0xdde7, 0x4497, 0x94, 0x61, 0x6f, 0x87, 0xaf, 0x5e, 0x06, 0x59);

static HRESULT dxc(FARPROC create, const char *text, size_t length, ID3DBlob **messages) {
    struct { const void *text; size_t length; UINT encoding; } source = {text, length, CP_UTF8};
    const WCHAR *options[] = {L"-E", L"main", L"-T", L"cs_6_6", L"-HV", L"2018", L"-no-warnings", L"-enable-16bit-types"};
    void *compiler, *result;
    HRESULT status = ((HRESULT(WINAPI *)(REFGUID, REFGUID, void **))create)(&DXC, &DXC_COMPILER3, &compiler);
    if (FAILED(status)) return status;
    status = METHOD(compiler, 3, void *, void *, UINT, void *, REFGUID, void **)(
        compiler, &source, options, ARRAYSIZE(options), NULL, &DXC_RESULT, &result);
    if (FAILED(status)) return status;
    METHOD(result, 3, HRESULT *)(result, &status);
    METHOD(result, 5, ID3DBlob **)(result, messages);
    return status;
}

int main(int count, char **words) {
    HMODULE library = LoadLibraryA(words[1]);
    pD3DCompile fxc = (pD3DCompile)GetProcAddress(library, "D3DCompile");
    FARPROC create = GetProcAddress(library, "DxcCreateInstance");
    for (int i = 2; i < count; i++) {
        static char text[1 << 24], name[MAX_PATH];
        FILE *source = fopen(words[i], "rb");
        if (!library || !source) return 1;
        size_t length = fread(text, 1, sizeof text, source);
        fclose(source);

        ID3DBlob *code, *messages = NULL;
        HRESULT status = create
            ? dxc(create, text, length, &messages)
            : fxc(text, length, words[i], NULL, NULL, "main", "cs_5_1", D3DCOMPILE_ENABLE_STRICTNESS, 0, &code, &messages);
        snprintf(name, sizeof name, "%s.said", words[i]);
        FILE *said = fopen(name, "wb");
        if (FAILED(status)) fprintf(said, "%lx ", status);
        if (FAILED(status) && messages) fwrite(ID3D10Blob_GetBufferPointer(messages), 1, ID3D10Blob_GetBufferSize(messages), said);
        fclose(said);
    }
}
